"""The NumPy template on files of unscaled columns. The others share its rows.py, and test_install.py runs them."""

import sys
from dataclasses import replace
from importlib import import_module

import numpy as np
import pandas as pd
import pytest

import ccwf
from ccwf.controllers import Cyclic, FedAvg, Swarm
from ccwf.execution.disclosure import Disclosure
from ccwf.job.load import load_job
from ccwf.tables.site import INVENTED, SiteTables
from tests.cli.inline import ccwf as command
from tests.support.federation import SITES, run_job

FEATURES = ["age", "pressure", "cholesterol"]


def patients(seed, count=120):
    z = np.random.default_rng(seed).normal(size=(count, 3))
    table = pd.DataFrame((z * [10, 15, 4000] + [55, 130, 24000]).round(1), columns=FEATURES)
    return table.assign(ill=(z.sum(axis=1) > 0).astype(int))


class Template:
    """A job from `ccwf new`, and a folder of data for each site."""

    def __init__(self, directory):
        self.directory = directory
        self.task = import_module("task")
        self.params = load_job(directory / "job").params
        for seed, site in enumerate(SITES):
            self.write(site, patients(seed, 60 * (seed + 1)))

    def write(self, site, table, **form):
        (self.directory / site).mkdir(exist_ok=True)
        for part in ("train", "test"):
            table.to_csv(self.directory / site / f"{part}.csv", **{"index": False} | form)

    def run(self, workflow, with_data=True):
        def at_site(function):
            return lambda weights, ctx: function(weights, replace(ctx, data=self.directory / ctx.site))

        train, evaluate = (at_site(f) if with_data else f for f in (self.task.train, self.task.evaluate))
        return run_job(workflow, model=self.task.initial_model, train=train, evaluate=evaluate, params=self.params)


@pytest.fixture
def template(tmp_path, monkeypatch):
    command("new", tmp_path / "job")
    monkeypatch.syspath_prepend(tmp_path / "job")
    for name in ("task", "rows"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield Template(tmp_path)
    del sys.modules["task"], sys.modules["rows"]


@pytest.mark.parametrize(("kind", "start_round"), [(Swarm, 0), (Cyclic, 0), (FedAvg, 0), (Swarm, 1), (Cyclic, 1)])
def test_unscaled_columns_train_well_and_the_model_scales_new_rows(template, kind, start_round):
    outcome = template.run(kind(num_rounds=5, start_round=start_round))
    model, new = outcome.model(), patients(99, 500)
    x = sys.modules["rows"].scaled(new[FEATURES].to_numpy(), model)
    assert np.mean((x @ model["weight"] + model["bias"]).argmax(axis=1) == new["ill"]) > 0.93
    assert outcome.warnings == []


def test_the_scaling_is_that_of_the_pooled_rows_though_one_site_never_measures_a_column(template):
    template.write("a", patients(0, 60).assign(cholesterol=0))
    pooled = pd.concat(pd.read_csv(template.directory / site / "train.csv") for site in SITES)[FEATURES].to_numpy()
    x = sys.modules["rows"].scaled(pooled, template.run(Swarm(num_rounds=3)).model())
    np.testing.assert_allclose([x.mean(axis=0), x.std(axis=0)], [[0] * 3, [1] * 3], atol=1e-9)


def test_a_site_with_few_rows_keeps_their_means_to_itself(template):
    template.write("a", patients(0, 4))
    ctx = ccwf.Context(data=template.directory / "a", params=template.params)
    assert not template.task.train(template.task.initial_model(ctx), ctx).weights["moments"].any()


def test_a_site_that_saves_its_files_otherwise_gives_the_same_model(template):
    clean = template.run(Swarm(num_rounds=2)).model()
    template.write("b", patients(1).iloc[:, ::-1].rename(columns=str.upper), sep=";", decimal=",", index=True)
    error = template.run(Swarm(num_rounds=2)).error
    assert error["site"] == "b"
    assert "train.csv: column 'AGE', row 2" in error["message"]
    for part in ("train", "test"):
        (template.directory / "b" / f"{part}.csv.yaml").write_text('decimal: ","')
    np.testing.assert_equal(template.run(Swarm(num_rounds=2)).model(), clean)


def test_invented_rows_are_named_in_the_result(template):
    outcome = template.run(Swarm(num_rounds=2), with_data=False)
    assert {warning["message"] for warning in outcome.warnings} == {INVENTED}


def test_a_job_from_the_templates_of_the_first_release_is_warned_of_its_invented_rows():
    warnings = run_job(Swarm(num_rounds=1), params={"make_up_data": True}).warnings
    assert {warning["site"] for warning in warnings if "invented rows" in warning["message"]} == set(SITES)


def test_such_a_job_fails_at_a_deployed_site_without_data():
    outcome = run_job(Swarm(num_rounds=1), params={"make_up_data": True}, disclosure=Disclosure(deployed=True))
    assert "would invent rows in place of real ones, but this site has no data path" in outcome.error["message"]


def test_a_deployed_site_without_data_invents_nothing(template):
    ctx = ccwf.Context(params=template.params, _tables=SiteTables(deployed=True))
    with pytest.raises(ccwf.Error, match=r"has no data path. Its owner has to set `data` in its settings.yaml"):
        template.task.train(template.task.initial_model(ctx), ctx)


def test_a_strategy_with_steps_of_its_own_leaves_the_scaling_right(template):
    overrides = {"swarm.strategy": "fedadam", "swarm.clip_norm": 1, "swarm.num_rounds": 2}
    data = template.directory / "{site}"
    result = ccwf.simulate(
        template.directory / "job", sites=SITES, data=data, overrides=overrides, workspace=template.directory / "w"
    )
    count, total, _ = result.model("last")["moments"]
    pooled = pd.concat(pd.read_csv(template.directory / site / "train.csv") for site in SITES)
    np.testing.assert_allclose(total / count, pooled[FEATURES].mean())


def test_rounds_are_scored_on_rows_that_are_not_trained_on_and_only_the_last_workflow_on_the_test_rows(template):
    ctx = ccwf.Context(data=template.directory / "a", params=template.params)
    trained, held_out = ({*map(tuple, sys.modules["rows"].site_rows(ctx, part)[0])} for part in ("train", "validation"))
    assert (len(trained), len(held_out), trained & held_out) == (48, 12, set())
    data = template.directory / "{site}"
    result = ccwf.simulate(template.directory / "job", sites=SITES, data=data, workspace=template.directory / "w")
    training, test = result.workflows
    assert [score["examples"] for score in training["rounds"][0]["scores"].values()] == [12, 24, 36]
    assert [row["best"]["examples"] for row in test["evaluations"].values()] == [60, 120, 180]
    assert list(test["evaluations"]["a"]) == ["last", "best"]
