"""One job of all three workflows with a model of several chunks, run on each route and compared with plain loops."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ccwf
from tests.end_to_end import awkward, plain
from tests.end_to_end.harness import COMPLETED, write_job
from tests.end_to_end.toy import fingerprint

SITES = ["north", awkward.IDLE, "south"]
TRAINERS = ["north", "south"]
WORKFLOWS = [
    {"use": "cyclic", "num_rounds": 2},
    {"use": "swarm", "num_rounds": 3, "key_metric": "peak"},
    {"use": "cross_site_eval"},
]


@pytest.fixture(scope="module", params=["direct", "relay"])
def result(request, tmp_path_factory):
    home = tmp_path_factory.mktemp(request.param)
    for site in SITES:
        (home / site).mkdir()
    save_file(awkward.initial_model(), home / SITES[0] / "init.safetensors")
    shards = {"direct": "auto", "relay": 1}[request.param]
    workflows = [flow | {"shards": shards} if flow["use"] == "swarm" else flow for flow in WORKFLOWS]
    job = write_job(home, workflows=workflows, model="{data}/init.safetensors", executor={"module": "awkward"})
    shutil.copy(awkward.__file__, job)
    relay = request.param == "relay"
    result = ccwf.simulate(job, sites=SITES, workspace=home / "run", data=home / "{site}", relay=relay)
    assert (result.status, result.error) == (COMPLETED, None)
    return result


@pytest.fixture(scope="module")
def expected():
    cyclic = plain.cyclic(awkward.train, awkward.initial_model(), SITES, 2)
    return SimpleNamespace(cyclic=cyclic, swarm=plain.swarm(awkward.train, cyclic.models[-1], SITES, 3))


def fingerprints(scores):
    return {name: score["metrics"]["fingerprint"] for name, score in scores.items()}


def assert_all_sites_scored(workflow, models):
    scored = [fingerprints(round["scores"]) for round in workflow["rounds"]]
    assert scored == [dict.fromkeys(SITES, fingerprint(model)) for model in models]


def test_cyclic_equals_a_plain_loop(result, expected):
    assert_all_sites_scored(result.workflows[0], expected.cyclic.models)


def test_swarm_equals_a_plain_loop(result, expected):
    assert_all_sites_scored(result.workflows[1], expected.swarm.models)
    for site in SITES:
        last = load_file(result.directory / "sites" / site / "models" / "last.safetensors")
        plain.assert_same(last, expected.swarm.models[-1])


def test_an_aggregator_trains_and_a_site_scores_its_own_model(result, request):
    rounds = result.workflows[1]["rounds"]
    is_shared = request.node.callspec.params["result"] == "direct"
    assert [round["aggregator"] for round in rounds] == ([None] * 3 if is_shared else SITES)
    assert all(site in round["contributors"] for site, round in zip(SITES, rounds, strict=True))
    assert all(site in result.workflows[2]["evaluations"][site] for site in TRAINERS)


def test_odd_tensors_keep_their_dtype_and_shape(result, expected):
    last, initial = result.model(), awkward.initial_model()
    assert {name: (v.dtype, v.shape) for name, v in last.items()} == {n: (v.dtype, v.shape) for n, v in initial.items()}
    assert np.all((last["half"] > 58_000) & (last["half"] < 60_000))
    assert last["counter"] > 0
    assert last["mask"].tolist() == [True, False, True]
    np.testing.assert_array_equal(last["head"], last["embedding"])
    np.testing.assert_array_equal(last["strided"], expected.swarm.models[-1]["strided"])


def test_a_site_with_no_examples_weighs_nothing(result, expected):
    for round in result.workflows[1]["rounds"]:
        assert [site for site, entry in round["contributors"].items() if entry["examples"]] == TRAINERS
    plain.assert_same(result.model(), expected.swarm.models[-1])


def test_each_evaluator_gets_the_right_models_and_none_for_one_that_does_not_exist(result, expected):
    swarm, workflow = expected.swarm, result.workflows[2]
    models = swarm.updates[-1] | {"last": swarm.models[-1], "best": swarm.models[awkward.PEAK]}
    row = {name: fingerprint(model) for name, model in models.items()}
    assert len(set(row.values())) == 4
    assert {site: fingerprints(scores) for site, scores in workflow["evaluations"].items()} == dict.fromkeys(SITES, row)
    assert "no model" in workflow["absent"][awkward.IDLE]


def test_the_initial_model_is_read_at_the_starting_site_only(result, expected):
    assert [path.parent.name for path in result.directory.parent.rglob("init.safetensors")] == [SITES[0]]
    first = result.workflows[0]["rounds"][0]
    assert first["metrics"]["fingerprint"] == fingerprint(expected.cyclic.models[0])


def test_changes_in_place_reach_neither_best_nor_a_kept_model(result, expected):
    assert result.workflows[1]["best"]["round"] == awkward.PEAK
    plain.assert_same(result.model("best"), expected.swarm.models[awkward.PEAK])
    scored = fingerprints(result.workflows[2]["evaluations"]["north"])
    assert scored["south"] == fingerprint(expected.swarm.updates[-1]["south"])
