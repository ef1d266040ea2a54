"""What the filters make of known numbers, and what the gate lets out of an update whatever they make of it."""

import asyncio
from pathlib import Path

import numpy as np
import pytest

import ccwf
from ccwf.execution.calls import Call, Outcome, Task
from ccwf.execution.loaded_job import LoadedJob
from ccwf.gate.filter_gate import FilterGate
from ccwf.integrations.nvflare.filters.steps import ExcludeVars, PercentilePrivacy, SVTPrivacy
from ccwf.protocol.plan import Workflow
from ccwf.tensors.frozen.known_parts import KnownParts
from ccwf.tensors.packed import mark_constants, pack
from ccwf.tensors.update import pack_update
from ccwf.workflow.filters import TaskFilters
from ccwf.workflow.records import Score


def floats(*values):
    return np.array(values, np.float32)


def svt(**given):
    usual = {"fraction": 0.1, "epsilon": 0.1, "noise_var": 0.1, "gamma": 1e-5, "tau": 1e-6, "replace": False}
    return SVTPrivacy(**usual | given)


class Site:
    """A site's `FilterGate`, with the job's code replaced by what the test says that it returns."""

    def __init__(self, directory, *chain, **filters):
        executor = ccwf.Executor()
        executor._filters_of = lambda site: TaskFilters(**{"returned": {"train": chain}} | filters)
        workflows = (Workflow("swarm", "swarm", None),)
        job = LoadedJob(
            folder=Path(), sites=("a",), seed=0, model=None, executor=executor, params={}, workflows=workflows
        )
        self.warnings = []
        self.gate = FilterGate(
            job,
            "a",
            directory,
            asyncio.to_thread,
            lambda said: self.warnings.append(said.message),
            KnownParts(asyncio.to_thread),
        )

    def train(self, start, train, *, steps=1, difference=False, round=0):
        """`train` is the whole trained weights, or makes them from those that it is given."""

        async def run(call):
            model, omitted = pack_update(train(call.model.copy()) if callable(train) else train, call.model)
            return Outcome(model, Score(steps, omitted=omitted), difference=difference)

        self.outcome = asyncio.run(self.gate.run(Call(Task.TRAIN, "a", 0, round, mark_constants(pack(start))), run))
        return self.outcome.model and {name: values.tolist() for name, values in self.outcome.model.copy().items()}

    def submit(self, weights):
        async def run(call):
            return Outcome(pack(weights), Score(1, counted=False))

        return asyncio.run(self.gate.run(Call(Task.SUBMIT_MODEL, "a"), run)).model.copy()


def test_percentile_privacy_zeroes_below_the_cutoff_of_all_tensors_and_limits_each_step():
    tensors = {"a": floats(1, -2, 3, -4), "b": floats(5, -6, 20, -40), "scalar": np.array(90, np.float32)}
    filtered = PercentilePrivacy(percentile=37.5, gamma=4).apply(tensors, steps=2)  # the cutoff is the fourth of nine
    assert {name: values.tolist() for name, values in filtered.items()} == {
        "a": [0, 0, 0, -4],
        "b": [5, -6, 8, -8],
        "scalar": 90,
    }


@pytest.mark.parametrize(("difference", "expected"), [(True, [10, 10, 13, 13]), (False, [0, 0, 3, 3])])
def test_an_update_is_filtered_in_the_form_in_which_it_was_sent(tmp_path, difference, expected):
    site = Site(tmp_path, PercentilePrivacy(percentile=50, gamma=3))
    assert (
        site.train({"w": floats(10, 10, 10, 10)}, {"w": floats(11, 12, 13, 14)}, difference=difference)["w"] == expected
    )


@pytest.mark.parametrize(("difference", "kind"), [(True, "differences"), (False, "whole weights")])
def test_an_update_of_a_kind_that_a_filter_does_not_take_stays_at_the_site(tmp_path, difference, kind):
    other_kind = PercentilePrivacy(percentile=0, gamma=1, for_weights=difference, for_differences=not difference)
    site = Site(tmp_path, other_kind, ExcludeVars(pattern="v"))
    assert site.train({"w": floats(0)}, {"w": floats(5)}, difference=difference) is None
    assert site.outcome.score.refused.startswith(f"it holds {kind}, which the data_kinds of the filter Percentile")


@pytest.mark.parametrize(("difference", "expected"), [(True, 11), (False, 3)])
def test_a_filter_may_be_named_once_for_each_kind_of_data(tmp_path, difference, expected):
    for_differences = PercentilePrivacy(percentile=0, gamma=1, for_weights=False)
    for_weights = PercentilePrivacy(percentile=0, gamma=3, for_differences=False)
    site = Site(tmp_path, for_differences, for_weights)
    assert site.train({"w": floats(10)}, {"w": floats(15)}, difference=difference) == {"w": [expected]}


def test_a_chain_keeps_its_order(tmp_path):
    start = {"a": floats(0, 0), "b": floats(0, 0)}
    trained = {"a": floats(1, 2), "b": floats(3, 4)}
    chain = [PercentilePrivacy(percentile=50, gamma=9), ExcludeVars(names=frozenset("b"))]
    assert Site(tmp_path, *chain).train(start, trained) == {"a": [0, 0], "b": [0, 0]}
    assert Site(tmp_path, *reversed(chain)).train(start, trained) == {"a": [0, 2], "b": [0, 0]}


def test_a_filter_on_the_model_that_a_cycle_passes_on_gets_whole_weights(tmp_path):
    chain = [PercentilePrivacy(percentile=0, gamma=1), PercentilePrivacy(percentile=0, gamma=5, after_adding=True)]
    assert Site(tmp_path, *chain).train({"w": floats(2, 7)}, {"w": floats(9, 9)}, difference=True) == {"w": [3, 5]}


def test_a_difference_from_a_filtered_model_is_added_to_the_jobs_own(tmp_path):
    site = Site(tmp_path, given={"train": (PercentilePrivacy(percentile=0, gamma=1),)})
    assert site.train({"w": floats(5)}, lambda given: {"w": given["w"] * 3}, difference=True) == {"w": [7]}
    assert site.train({"w": floats(5)}, lambda given: {"w": given["w"] * 3}) == {"w": [3]}


def test_what_exclude_vars_keeps_back_is_listed_and_the_rest_keeps_its_bytes(tmp_path):
    site = Site(tmp_path, ExcludeVars(pattern=r"^head\."))
    start = {"head.w": floats(1), "body.head.w": floats(1e9), "count": np.array([0])}
    trained = {"head.w": floats(2), "body.head.w": floats(0.1), "count": np.array([2**62 + 1])}
    assert site.train(start, trained, difference=True) == {
        "head.w": [1],
        "body.head.w": [floats(0.1)],
        "count": [2**62 + 1],
    }
    assert site.outcome.score.omitted == ("head.w",)
    assert site.outcome.model.layout.by_name["head.w"].unchanged


def test_an_update_of_which_nothing_may_leave_is_refused(tmp_path):
    site = Site(tmp_path, ExcludeVars(pattern="."))
    assert site.train({"w": floats(0)}, {"w": floats(1)}) is None
    assert site.outcome.score.refused == "the job's filters let none of its tensors leave"


@pytest.mark.parametrize("declared", [True, False])
def test_an_excluded_tensor_does_not_leave_under_the_name_of_its_twin(tmp_path, declared):
    first = floats(1, 2)
    start = {"embed": first, "head": first if declared else first.copy(), "w": floats(0)}
    trained = {"embed": floats(3, 4), "head": floats(3, 4), "w": floats(1)}
    exclude = ExcludeVars(names=frozenset({"head"}))
    site = Site(tmp_path, returned={"train": (exclude,), "submit_model": (exclude,)})
    assert site.train(start, trained) == {"embed": [1, 2], "head": [1, 2], "w": [1]}
    assert list(site.submit(trained)) == ["w"]
    assert "also keeps back 'embed'" in site.warnings[0]


def test_tied_tensors_get_one_draw_of_noise(tmp_path):
    start = dict.fromkeys(("embed", "head"), np.zeros(50, np.float32))
    update = Site(tmp_path, svt(fraction=1)).train(start, dict.fromkeys(start, np.arange(50, dtype=np.float32)))
    assert update["embed"] == update["head"] != [0] * 50


def test_masks_counters_and_half_precision_keep_their_dtypes_and_extra_state_stays(tmp_path):
    def model(step, extra):
        return {
            "mask": floats(-np.inf, step),
            "half": np.array([step], np.float16),
            "count": np.array(7 * step),
            "flags": np.array([bool(step)]),
            "layer._extra_state": {"seen": extra},
        }

    site = Site(tmp_path, PercentilePrivacy(percentile=0, gamma=0.25))
    start = mark_constants(pack(model(0, "none")))

    async def run(call):
        return Outcome(pack_update(model(1, "a patient"), start)[0], Score(1), difference=True)

    update = asyncio.run(site.gate.run(Call(Task.TRAIN, "a", model=start), run)).model
    assert [tensor.dtype for tensor in update.layout.tensors] == [tensor.dtype for tensor in start.layout.tensors]
    values = update.copy()
    assert values.pop("layer._extra_state") == {"seen": "none"}
    expected = {"mask": [-np.inf, 0.25], "half": [0.25], "count": 7, "flags": [False]}
    assert {name: array.tolist() for name, array in values.items()} == expected


def test_svt_has_the_scales_of_noise_of_nvflare_2_9():
    assert svt(epsilon=5, gamma=2, noise_var=0.5).scales(4) == pytest.approx((2, 4, 8))  # epsilon is split 1 to 4
    assert svt(epsilon=5, gamma=2, epsilon_query=1, epsilon_release=32).scales(4) == pytest.approx((0.5, 16, 0.5))
    assert svt(epsilon=5, gamma=2, epsilon_threshold=1).scales(4)[:2] == pytest.approx((2, 4))


def test_svt_with_little_noise_releases_its_fraction_of_what_passes_the_threshold_limited_to_gamma():
    step = svt(fraction=0.25, epsilon=1e12, noise_var=1e12, gamma=2, tau=1)
    [released] = step.apply({"w": np.tile([0.3, -30], 100)}, steps=3).values()
    assert not released[::2].any()
    assert released[released != 0] == pytest.approx([-6] * 50)


def test_svt_adds_laplace_noise_of_its_scale_and_never_the_same():
    step = svt(fraction=1, gamma=1, noise_var=0.5)
    first, second = (step.apply({"w": np.zeros(40_000)}, steps=1)["w"] for _ in range(2))
    assert np.abs(first).mean() == pytest.approx(4, rel=0.05)  # which is 10 standard errors
    assert not (first == second).any()


@pytest.mark.parametrize(("fraction", "released"), [(0, 0), (0.5, 5), (7, 10)])
def test_svt_ends_also_where_no_number_can_pass_the_threshold(fraction, released):
    assert np.count_nonzero(svt(fraction=fraction, tau=1e30).apply({"w": np.ones(10)}, steps=1)["w"]) == released


def test_a_round_that_is_redone_releases_the_same_noised_difference_also_after_a_restart(tmp_path):
    def release(start, trained, round):
        site = Site(tmp_path, svt(fraction=1, gamma=1))
        update = site.train({"w": np.full(8, start)}, {"w": np.full(8, trained)}, difference=True, round=round)
        return np.array(update["w"]) - start

    first = release(0.0, 1.0, round=0)
    assert (release(0.0, 1.0, round=1) != first).all()
    assert (release(0.0, 1.001, round=0) == first).all()
    assert release(3.0, 5.0, round=0) == pytest.approx(first)
    release(0.0, 1.0, round=2)
    assert sorted(path.name for path in (tmp_path / "recovery" / "noised").iterdir()) == [
        "w0-r1-train",
        "w0-r2-train",
    ]


@pytest.mark.parametrize(
    ("exclude", "words"),
    [
        (ExcludeVars(names=frozenset({"body", "haed"})), "names 'haed', .* Did you mean 'head'. .* remove it from"),
        (
            ExcludeVars(pattern="flatten"),
            "'flatten', which matches no tensor .* 'body', 'head', 'w'. .* remove the filter",
        ),
    ],
)
def test_what_exclude_vars_names_in_vain_lets_nothing_leave(tmp_path, exclude, words):
    weights = {"body": floats(1), "head": floats(2), "w": floats(3)}
    with pytest.raises(ccwf.Error, match=words):
        Site(tmp_path, exclude).train(weights, lambda given: {name: values + 1 for name, values in given.items()})
    with pytest.raises(ccwf.Error, match=words):
        Site(tmp_path, returned={"submit_model": (exclude,)}).submit(weights)
