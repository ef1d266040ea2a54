"""Which tensors `weights.local` keeps, and the ways in which their values could leave under another name."""

from types import SimpleNamespace

import numpy as np
import pytest

import ccwf
from ccwf.errors import ProtocolError
from ccwf.execution.answer_checks import AnswerChecks
from ccwf.execution.calls import Call, Outcome, Task
from ccwf.execution.local_split import LocalSplit
from ccwf.tensors import local_tensors
from ccwf.tensors.entries import Entries
from ccwf.tensors.layout import Tensor, TensorError
from ccwf.tensors.local_tensors import with_local_tensors, without_local_tensors
from ccwf.tensors.packed import pack
from ccwf.tensors.update import pack_update
from ccwf.workflow.value_codec import NO_STATE, freeze, thaw


def matrix(seed):
    return np.random.default_rng(seed).random((2, 3))


def started(first, *patterns):
    split = LocalSplit(patterns, None)
    return split, split.split_first_model(pack(first))


def test_a_tie_is_local_under_all_its_names_and_stays_a_tie():
    tensors = [Tensor(name, "float64", (2, 3)) for name in ("embed", "body", "head")]
    tensors[2] = tensors[2]._replace(tied_to="embed")
    split, shared = started(Entries(tensors, {"embed": matrix(0), "body": matrix(1), "head": matrix(0)}), "head")
    assert list(shared.views()) == ["body"]
    update, _ = pack_update({"embed": matrix(2), "body": matrix(3)}, split.whole(shared))
    weights = split.weights_for_code(split.split_update(update))
    assert list(weights) == ["embed", "body", "head"]
    assert weights["head"].tolist() == weights["embed"].tolist() == matrix(2).tolist()


def test_one_numpy_array_under_a_local_and_a_shared_name_is_refused_since_it_may_be_no_tie():
    zeros = np.zeros(2)
    with pytest.raises(ccwf.Error, match="'b' and 'a' are one array in the first model"):
        started({"a": zeros, "b": zeros, "c": np.ones(2)}, "b")


def test_a_tie_that_only_the_training_code_has_is_refused():
    split, shared = started({"embed": matrix(0), "head": matrix(0)}, "head")
    update, _ = pack_update({"embed": matrix(1), "head": matrix(1)}, split.whole(shared))
    with pytest.raises(TensorError, match="'head' and 'embed' are the same, but only one is in weights"):
        split.split_update(update)
    assert split.weights_for_code(shared)["head"].tolist() == matrix(0).tolist()


def test_a_frozen_copy_is_no_tie():
    split, shared = started({"student": matrix(0), "teacher": matrix(0), "bias": np.zeros(1)}, "teacher")
    update, _ = pack_update({"student": matrix(0), "teacher": matrix(0), "bias": np.ones(1)}, split.whole(shared))
    assert list(split.split_update(update).views()) == ["student", "bias"]


def test_a_submitted_model_loses_them_and_cannot_bring_them_under_another_name():
    split, _ = started({"body": matrix(0), "bn": matrix(1)}, "bn")
    assert list(split.split_submitted_model(pack({"body": matrix(2), "bn": matrix(3)})).views()) == ["body"]
    with pytest.raises(ccwf.Error, match=r"has 'module\.body', 'module\.bn', which the job's model lacks"):
        split.split_submitted_model(pack({"module.body": matrix(2), "module.bn": matrix(3)}))


@pytest.mark.parametrize("task", [Task.MODEL, Task.SUBMIT_MODEL])
def test_the_engine_refuses_a_local_tensor_from_code_that_has_gone_around_the_split(task):
    checks = AnswerChecks(SimpleNamespace(workflows=[], local=("bn",)), "north", share_logs=False, confined=True)
    checks.outcome(Call(task, "north"), Outcome(pack({"body": matrix(0)})))
    with pytest.raises(ProtocolError, match="a local tensor"):
        checks.outcome(Call(task, "north"), Outcome(pack({"body": matrix(0), "bn": matrix(1)})))


def test_extra_state_may_be_local():
    split, shared = started({"w": np.zeros(1), "bn._extra_state": {"patients": 0}}, "bn.*")
    update, _ = pack_update({"w": np.ones(1), "bn._extra_state": {"patients": 7}}, split.whole(shared))
    shared = split.split_update(update)
    assert list(shared.views()) == ["w"]
    assert split.weights_for_code(shared)["bn._extra_state"] == {"patients": 7}


@pytest.mark.parametrize("state", [{}, {"momentum": np.ones(2)}])
def test_their_stored_form_gives_back_the_state_and_names_a_newer_format(state, monkeypatch):
    split, _ = started({"body": matrix(0), "bn": matrix(1)}, "bn")
    frozen, local = without_local_tensors(with_local_tensors(freeze(state, "ctx.state"), split.local))
    assert (repr(thaw(frozen)), frozen == NO_STATE, local) == (repr(state), not state, split.local)
    with monkeypatch.context() as later:
        later.setattr(local_tensors, "FORMAT", 2)
        newer = with_local_tensors(NO_STATE, split.local)
    with pytest.raises(ccwf.Error, match="has format 2, and this ccwf reads format 1"):
        without_local_tensors(newer)
