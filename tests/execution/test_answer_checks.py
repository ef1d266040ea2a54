"""A job's code can write anything to its process's socket. The engine goes by none of it unchecked."""

import asyncio
import socket
import subprocess
import sys
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from ccwf.codec import encode
from ccwf.errors import ProtocolError
from ccwf.execution.answer_checks import MAX_NOTE, MAX_NOTES_OF_A_CALL, MAX_TEXT, AnswerChecks
from ccwf.execution.calls import Call, FromExecutor, Outcome, Task
from ccwf.execution.model_stream import from_bytes_with_models, to_bytes_with_models
from ccwf.execution.reply_files import ReplyFiles
from ccwf.process import executor_process
from ccwf.process.executor_process import ExecutorProcess, StartedExecutor
from ccwf.protocol.events import Logged, Warned
from ccwf.protocol.messages import Died, LogLine
from ccwf.tables.shapes import TableShape
from ccwf.tensors.frozen.split_model import FrozenPart, SplitModel
from ccwf.tensors.layout import Tensor, TensorError
from ccwf.tensors.packed import pack
from ccwf.tensors.snapshot_file import SnapshotFile
from ccwf.wire.framing import frame
from ccwf.workflow.pooling.histograms import Histogram
from ccwf.workflow.pooling.parts import Part
from ccwf.workflow.records import Score

MODEL = pack({"w": np.zeros(3, np.float32)})
BASE = pack({"base": np.zeros(3, np.float32)})
SPLIT = SplitModel(pack(MODEL.views() | BASE.views()).layout, MODEL, FrozenPart(BASE.layout, BASE.data, bytes(32)))
TRAIN = Call(Task.TRAIN, "north", model=MODEL)
TWO_CASES = Histogram.of(np.array([False, True]), np.array([0.0, 1.0])).to_bytes()
LONG = "x" * 2 * MAX_NOTE


@pytest.fixture
def checks():
    job = SimpleNamespace(workflows=[SimpleNamespace(name="swarm")], local=("own.*",))
    return AnswerChecks(job, "north", share_logs=False, confined=True)


@pytest.mark.parametrize(
    "note",
    [
        Logged("south", "swarm", 0, "loss", 1.0),
        Logged("north", "a patient", 0, "loss", 1.0),
        Logged("north", "swarm", 0, "x" * 201, 1.0),
        Warned("south", "swarm", 0, "hello"),
        TableShape("north", LONG, (), ()),
    ],
    ids=["another site", "another workflow", "a long name", "another site's warning", "a large table"],
)
def test_an_unfit_note_is_refused(checks, note):
    with pytest.raises(ProtocolError):
        checks.note(note)


@pytest.mark.parametrize(
    ("call", "outcome"),
    [
        (TRAIN, Outcome(pack({"other": np.zeros(3, np.float32)}))),
        (TRAIN._replace(model=SPLIT), Outcome(MODEL)),
        (TRAIN._replace(model=SPLIT), Outcome(SPLIT, Score(omitted=("base",)))),
        (TRAIN._replace(task=Task.EVALUATE), Outcome(MODEL)),
        (Call(Task.MODEL, "north"), Outcome()),
        (TRAIN, Outcome(score=Score(metrics=dict.fromkeys(map(str, range(1001)), 0.0)))),
        (TRAIN, Outcome(score=Score(metrics={"x" * 201: 0.0}))),
        (TRAIN, Outcome(score=Score(seconds={"a patient": 0.0}))),
        (TRAIN, Outcome(score=Score(omitted=("a patient",)))),
        (TRAIN, Outcome(state=SnapshotFile(b"", [], 99))),
    ],
    ids=[
        "other tensors",
        "too few",
        "a frozen part",
        "a model",
        "no model",
        "many metrics",
        "a long name",
        "seconds",
        "omitted",
        "state",
    ],
)
def test_an_unfit_outcome_is_refused(checks, call, outcome):
    with pytest.raises(ProtocolError):
        checks.outcome(call, outcome)


@pytest.mark.parametrize(
    "parts",
    [
        {"unreported": Part("sum")},
        {"m": Part("sum", histogram=TWO_CASES)},
        {"m": Part("auc", 2)},
        {"m": Part("auc", 2, b"a patient")},
        {"m": Part("auc", 100, TWO_CASES)},
        {"m": Part("auc", 2, TWO_CASES, overall=1.0)},
        {"m": Part("auc", 2, TWO_CASES, ticket=0)},
    ],
    ids=repr,
)
def test_an_unfit_part_of_a_pooled_metric_is_refused(checks, parts):
    checks.outcome(TRAIN, Outcome(score=Score(metrics={"m": 1.0}, pooled={"m": Part("auc", 2, TWO_CASES)})))
    with pytest.raises(ProtocolError):
        checks.outcome(TRAIN, Outcome(score=Score(metrics={"m": 1.0}, pooled=parts)))


def test_texts_are_cut_and_the_log_says_who_wrote(checks):
    assert len(checks.outcome(TRAIN, Outcome(error=LONG)).error) == MAX_TEXT
    assert len(checks.outcome(TRAIN, Outcome(score=Score(refused=LONG))).score.refused) == MAX_TEXT
    assert len(checks.note(Warned(None, "swarm", 0, LONG)).message) == MAX_TEXT
    assert len(encode(checks.note(LogLine(20, LONG, {"more": LONG})))) < MAX_NOTE
    assert checks.note(LogLine(20, "job process stopped", {"source": "engine"})).fields == {"source": "executor"}
    assert checks.note(TableShape("north", "key", (), ("a patient",))).names == ()


def test_each_call_has_a_limited_number_of_warnings(checks):
    warning = Warned("north", "swarm", 0, "again")
    assert [checks.note(warning) for _ in range(MAX_NOTES_OF_A_CALL + 1)][-2:] == [warning, None]
    checks.outcome(TRAIN, Outcome())
    assert checks.note(warning) == warning


def test_the_word_that_a_model_is_finite_is_not_taken(checks):
    model = pack({"w": np.full(3, np.nan, np.float32)})
    model.finite = True
    with pytest.raises(TensorError, match="NaN"):
        checks.outcome(TRAIN, Outcome(model)).model.check_finite()


def test_a_model_that_no_memory_could_hold_is_refused_before_it_is_read():
    attachment = ([Tensor("w", "float32", (2**50,))], False, 0)
    with pytest.raises(ProtocolError, match="larger than this machine's memory"):
        from_bytes_with_models(frame(encode(([attachment], msgspec.Raw(encode(None))))), None)


@pytest.mark.parametrize(
    "sent",
    [frame(b"rubbish"), to_bytes_with_models(FromExecutor(note=Logged("south", "swarm", 0, "loss", 1.0)))],
    ids=["rubbish", "an unfit note"],
)
def test_a_process_that_sends_what_it_may_not_and_lives_on_is_ended(checks, tmp_path, monkeypatch, sent):
    monkeypatch.setattr(executor_process, "EXIT_AFTER_CLOSING", 0)
    ours, theirs = socket.socketpair()

    async def first_message(process):
        told = asyncio.Queue()
        started = StartedExecutor(process.pid, ours, process.wait)
        executor = ExecutorProcess(started, ReplyFiles(tmp_path), told.put_nowait, checks)
        theirs.sendall(sent)
        message = await told.get()
        await executor.close()
        return message

    with theirs, subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as process:
        message = asyncio.run(first_message(process))
        assert process.returncode == -9
    assert isinstance(message, Died)
    assert "sent what it may not" in message.reason
