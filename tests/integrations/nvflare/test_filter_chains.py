"""Where each chain of filters in a job's files is applied, what `check` says of it, and what is refused."""

import json

import numpy as np
import pytest

import ccwf
from ccwf.integrations.nvflare.filters.steps import ExcludeVars, PercentilePrivacy
from tests.end_to_end.harness import COMPLETED
from tests.integrations.nvflare.test_answers import CYCLIC, SWARM, Written, of

FEDAVG = of("FedAvg", num_clients=2)
EVALUATION = of("CrossSiteEvalServerController")
PERCENTILE = of("PercentilePrivacy")
FOR_WEIGHTS = of("PercentilePrivacy", data_kinds=["WEIGHTS"])
FOR_DIFFERENCES = of("PercentilePrivacy", data_kinds=["WEIGHT_DIFF"])
DATA = "task_data_filters"
RESULTS = "task_result_filters"


def chain(*filters, tasks=("train",), **more):
    return {"tasks": tasks, "filters": filters or [PERCENTILE], **more}


class Filtered(Written):
    def filter(self, section, *chains, side="client"):
        path = self.path / "app" / "config" / f"config_fed_{side}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {section: chains}, indent=1))
        return self

    def filters(self):
        return self.load().executor._filters_of("site-1")

    def places(self):
        filters = self.filters()
        return [
            f"{model} {task}"
            for model in ("given", "returned")
            for task, steps in getattr(filters, model).items()
            for _ in steps
        ]

    def notes(self):
        return "\n".join(note for note in self.load().notes if "filter" in note.partition(": ")[2])


@pytest.fixture
def job(tmp_path):
    return Filtered(tmp_path / "job")


@pytest.mark.parametrize(
    ("workflow", "side", "section", "entry", "places", "note"),
    [
        (FEDAVG, "client", RESULTS, chain(), ["returned train"], ""),
        (FEDAVG, "client", RESULTS, chain(direction="INOUT", disabled=True), ["returned train"], ""),
        (FEDAVG, "client", RESULTS, chain(tasks=["train", "validate"]), ["returned train"], ""),
        (FEDAVG, "client", RESULTS, chain(FOR_DIFFERENCES), ["returned train"], ""),
        (FEDAVG, "client", RESULTS, chain(FOR_DIFFERENCES, FOR_WEIGHTS), ["returned train"] * 2, ""),
        (FEDAVG, "client", DATA, chain(FOR_DIFFERENCES), ["given train"], "data_kinds rules this filter out"),
        (FEDAVG, "client", RESULTS, chain(tasks=["validate"]), [], "filters nothing"),
        (SWARM, "client", RESULTS, chain(tasks=["swarm_report_final_result"]), [], "filters nothing"),
        (FEDAVG, "server", RESULTS, chain(), ["returned train"], ""),
        (FEDAVG, "client", DATA, chain(direction="inout"), ["given train"], ""),
        (FEDAVG, "server", DATA, chain(), ["given train"], "hides nothing from a site"),
        (FEDAVG, "client", RESULTS, chain(direction="in"), ["returned train"], "never sends this in the direction"),
        (FEDAVG, "client", DATA, chain(direction="out"), ["returned train"], "never sends this in the direction"),
        (FEDAVG, "client", RESULTS, chain(tasks=["tr*"]), ["returned train"], "for a name and not a pattern"),
        (FEDAVG, "client", RESULTS, chain(tasks=["train", "tr*"]), ["returned train"], ""),
        (SWARM, "client", RESULTS, chain(), ["returned train"], "Without the filter, the weights are NVFlare's"),
        (SWARM, "server", RESULTS, chain(), ["returned train"], "NVFlare skips it"),
        (SWARM, "client", RESULTS, chain(tasks=["swarm_*"]), ["returned train"], "NVFlare skips it"),
        (SWARM, "client", RESULTS, chain(tasks=["*"]), ["returned train", "returned submit_model"], "NVFlare skips it"),
        (SWARM, "client", DATA, chain(tasks=["swarm_learn"]), ["given train"], "the weights may differ"),
        (
            SWARM,
            "client",
            DATA,
            chain(tasks=["swarm_report_learn_result"], direction="out"),
            ["returned train"],
            "every update",
        ),
        (
            CYCLIC,
            "client",
            DATA,
            chain(tasks=["cyclic_learn"], direction="out"),
            ["returned train"],
            "and not the last",
        ),
    ],
)
def test_every_chain_is_applied_and_check_says_where_nvflare_differs(job, workflow, side, section, entry, places, note):
    job.write(workflow).filter(section, entry, side=side)
    assert job.places() == places
    assert note in job.notes()
    assert bool(note) == bool(job.notes())


def test_a_sites_filters_come_before_the_servers_on_the_way_out_and_after_them_on_the_way_in(job):
    job.write(FEDAVG)
    for section in (DATA, RESULTS):
        job.filter(section, chain(of("ExcludeVars", exclude_vars="a.b"), of("ExcludeVars", exclude_vars=["a(", "c"])))
        job.filter(section, chain(), side="server")
    sites = (ExcludeVars(pattern="a.b"), ExcludeVars(names=frozenset({"a(", "c"})))
    servers = (PercentilePrivacy(percentile=10, gamma=0.01),)
    assert job.filters().returned == {"train": sites + servers}
    assert job.filters().given == {"train": servers + sites}


@pytest.mark.parametrize(
    ("entry", "fault"),
    [
        (chain({"path": "mine.PercentilePrivacy"}), "cannot run the filter mine.PercentilePrivacy"),
        (chain(of("HEModelEncryptor")), "never skips a filter"),
        (chain(of("NPTrainer")), "it is no filter"),
        (
            chain(tasks=["validate", "trian"]),
            "no task 'trian' to filter, and no filter is skipped. Did you mean 'train'?",
        ),
        (chain(tasks=[]), "a chain needs 'filters', and the 'tasks'"),
        ({"tasks": ["train"]}, "a chain needs 'filters'"),
        (chain(directon="in"), "no key 'directon'"),
        (chain(direction="up"), "direction must be in, out or inout"),
        (chain(tasks=["swarm_report_final_result"]), "cannot filter a job's final model"),
        (chain(of("PercentilePrivacy", gamma=0)), "gamma must be"),
        (chain(of("PercentilePrivacy", percentile=101)), "percentile must be"),
        (chain(of("PercentilePrivacy", data_kinds=["METRICS"])), "data_kinds"),
        (chain(of("ExcludeVars", exclude_vars="(")), "not a regular expression"),
        (chain(of("SVTPrivacy", epsilon_query=0.1)), "two parts of epsilon"),
        (chain(of("SVTPrivacy", epsilon_query=0.01, epsilon_threshold=0.01)), "two parts of epsilon"),
    ],
)
def test_a_chain_that_could_not_be_applied_is_refused(job, entry, fault):
    assert fault in job.write().filter(DATA, entry).fault()


@pytest.mark.parametrize(
    ("entry", "lacking"),
    [
        (chain(FOR_WEIGHTS), "WEIGHT_DIFF"),
        (chain(FOR_WEIGHTS, of("ExcludeVars", exclude_vars="a")), "WEIGHT_DIFF"),
        (chain(FOR_DIFFERENCES, tasks=["submit_model"]), "WEIGHTS"),
    ],
)
def test_a_filter_whose_data_kinds_rule_out_what_leaves_is_refused(job, entry, lacking):
    assert f"data_kinds lacks {lacking}, " in job.write(SWARM, EVALUATION).filter(RESULTS, entry).fault()


@pytest.mark.parametrize(
    ("on_submit", "covered"),
    [
        ([PERCENTILE], True),
        ([of("PercentilePrivacy", gamma=9)], False),
        ([FOR_DIFFERENCES], False),
    ],
)
def test_a_script_submits_its_own_model_only_through_all_filters_of_its_updates(job, on_submit, covered):
    job.write(SWARM, EVALUATION).filter(RESULTS, chain(), chain(*on_submit, tasks=["submit_model"]))
    job.add("app/custom/train.py", "import nvflare.client as flare\nflare.is_submit_model()")
    assert job.filters().cover_submitted_model == covered
    assert ("own model is its last filtered update" in job.notes()) != covered


def test_neither_updates_nor_own_models_leave_a_swarm_unfiltered(launcher, tmp_path):
    filters = "task_result_filters = [{tasks = [train], filters = [{name = PercentilePrivacy, args.gamma = 0.5}]}]"
    launcher.change("*client.conf", "executors = [", f"{filters}\nexecutors = [")
    result = ccwf.simulate(launcher.path, workspace=tmp_path / "run", overrides={"step": 30, "num_rounds": 1})
    assert result.status == COMPLETED, result.error
    initial = np.arange(1, 10).reshape(3, 3)
    np.testing.assert_allclose(result.model("last")["numpy_key"], initial + (1 * 0.5 + 2 * 1) / 3, rtol=1e-6)
    scores = json.loads((result.directory / "cross_site_val" / "cross_val_results.json").read_text())["site-1"]
    assert (scores["site-1"], scores["site-2"]) == ({"mean": 5.5}, {"mean": 6})  # the script would submit 35 and 65


def test_a_missing_argument_beside_a_given_one_is_a_fault_and_no_crash(job):
    assert (
        "needs the argument 'learner_id'" in job.write(trainer=of("ModelLearnerExecutor", train_task="train")).fault()
    )
