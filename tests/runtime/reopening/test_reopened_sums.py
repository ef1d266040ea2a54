"""What a reopening allows in a job with masked sums, and what the sites refuse all the same."""

import shutil
from dataclasses import replace

import pytest

import ccwf
from ccwf.codec import encode
from ccwf.controllers import CrossSiteEval, Swarm
from ccwf.errors import JobStateError
from ccwf.protocol.messages import Reopening
from tests.runtime.reopening.test_stop_and_more_rounds import RANKED, ended, run
from tests.support.secure_watch import watching_releases


def secure_job(story):
    return run(Swarm(num_rounds=2), CrossSiteEval(), secure=True, story=story)


def reopened_wrongly(falsify):
    """The error of a job that is given a third round by a server which has changed its ledger with `falsify`."""

    async def story(federation):
        await ended(federation)
        federation.resume({"swarm.num_rounds": 3})
        federation.crash("server")
        ledger = federation.ledger
        falsify(federation, ledger)
        federation.stored = encode(ledger)
        federation.start("server")

    return secure_job(story).error["message"]


def test_the_training_gives_each_slot_one_input_and_the_evaluation_has_new_contexts():
    async def story(federation):
        await ended(federation)
        federation.resume({"swarm.num_rounds": 3})

    with watching_releases() as seen:
        assert secure_job(story).error is None
    for (_, slot), given in seen.inputs.items():
        assert len(given) == len({context for context, _ in given}) == (1 if slot.workflow == 0 else 2)


def with_a_new_patient(best_round, story=lambda federation: None):
    """The evaluations of a job of two rounds, and its outcome after a third, before which b has gained a patient."""
    patients = {"a": 10, "b": 10, "c": 10}
    before = []

    def evaluate(weights, ctx):
        metrics = {"goal": -abs(ctx.round - best_round), "loss": patients[ctx.site] * float(weights["shared"].sum())}
        return ccwf.Result(examples=patients[ctx.site], metrics=metrics)

    async def reopen(federation):
        before.append((await ended(federation)).workflows[1])
        patients["b"] += 1
        story(federation)
        federation.resume({"swarm.num_rounds": 3})

    outcome = run(Swarm(num_rounds=2, **RANKED), CrossSiteEval(), evaluate=evaluate, secure=True, story=reopen)
    return before[0], outcome


@pytest.mark.parametrize("best_round", [0, 1])
def test_a_best_model_that_has_stayed_keeps_its_totals_though_a_sites_data_has_changed(best_round):
    before, outcome = with_a_new_patient(best_round)
    after = outcome.workflows[1]
    assert (after["pooled"]["best"], after["examples"]["best"]) == (before["pooled"]["best"], 30)
    assert after["pooled"]["last"] != before["pooled"]["last"]


def test_a_site_whose_first_score_is_gone_gives_no_second():
    _, outcome = with_a_new_patient(0, lambda federation: shutil.rmtree(federation.directory / "b/recovery/scores"))
    assert (outcome.error["site"], "a second one could show its data" in outcome.error["message"]) == ("b", True)


def test_a_reopening_that_no_admin_has_signed_is_refused():
    def falsify(federation, ledger):
        federation.job = replace(federation.job, reopenings=0)

    assert "no admin has signed that" in reopened_wrongly(falsify)


def test_a_return_that_is_not_declared_gets_no_sum():
    def falsify(federation, ledger):
        ledger.reopened = ()

    assert "is gone, and a second one could show its data" in reopened_wrongly(falsify)


def test_a_reopening_does_not_open_the_rounds_that_were_summed():
    def falsify(federation, ledger):
        ledger.checkpoint = None
        ledger.results = {}
        ledger.produced = ()
        ledger.reopened = (Reopening(0, 0),)

    assert "is gone, and a second one could show its data" in reopened_wrongly(falsify)


def test_the_evaluation_does_not_run_again_from_the_model_that_it_had():
    def falsify(federation, ledger):
        ledger.final = True

    assert "from a model of before that" in reopened_wrongly(falsify)


def test_a_reopened_workflow_cannot_be_cut_back_to_the_rounds_that_it_had():
    async def story(federation):
        await ended(federation)
        federation.resume({"swarm.num_rounds": 3})
        federation.machines["server"].end.abort("enough")
        await ended(federation)
        with pytest.raises(JobStateError, match="at least 3, since it was reopened after 2"):
            federation.resume({"swarm.num_rounds": 2})
        federation.resume()

    assert secure_job(story).error is None


def test_a_workflow_that_was_cut_short_in_a_summed_round_is_not_reopened():
    async def story(federation):
        await federation.committed(0)
        federation.machines["server"].end.abort("enough")
        await ended(federation)
        federation.resume({"swarm.num_rounds": 1})
        await ended(federation)
        with pytest.raises(JobStateError, match="was cut short in round 1"):
            federation.resume({"swarm.num_rounds": 2})

    assert secure_job(story).error is None
