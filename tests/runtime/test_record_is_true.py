"""The record of a job holds what happened, once and whole, through faults and at any size within the limits."""

import asyncio
from collections import Counter

import pytest

import ccwf
from ccwf.controllers import CrossSiteEval, Swarm, cross_site_eval
from ccwf.process.reporter import JobReporter
from ccwf.protocol import messages as protocol
from ccwf.protocol import pieces
from tests.support.federation import add_rank, run_job


def test_the_values_of_a_round_that_is_trained_again_stand_once():
    runs = Counter()

    def train(weights, ctx):
        runs[ctx.site, ctx.round] += 1
        ctx.log("run", runs[ctx.site, ctx.round])
        ctx.log("run", runs[ctx.site, ctx.round])
        return add_rank(weights, ctx)

    async def story(federation):
        await federation.until(
            lambda: sum(getattr(e, "name", "") == "run" and e.round == 1 for e in federation.events) == 4
        )
        federation.crash("b")
        federation.start("b")

    outcome = run_job(Swarm(num_rounds=3), train=train, story=story, task_seconds={"c": 20})
    assert runs["b", 1] == 2
    logged = Counter((entry["site"], entry["round"], entry["value"]) for entry in outcome.logged)
    assert logged == {(site, round, count): 2 for (site, round), count in runs.items()}


def test_several_tasks_of_one_kind_in_a_round_each_keep_their_values():
    def evaluate(weights, ctx):
        ctx.log("seen", weights["w"][0])
        return ccwf.Result()

    outcome = run_job(Swarm(), CrossSiteEval(), evaluate=evaluate)
    seen = [
        entry["value"] for entry in outcome.logged if (entry["site"], entry["workflow"]) == ("a", "cross_site_eval")
    ]
    assert seen == pytest.approx([1, 2, 3, 14 / 6])


@pytest.mark.parametrize("restarted", [["server"], ["server", "b"], ["b"]])
def test_a_sites_restart_is_recorded_once_whether_or_not_the_server_restarts_too(restarted):
    async def story(federation):
        await federation.committed(1)
        federation.crash(*restarted)
        federation.start(*restarted)

    outcome = run_job(Swarm(num_rounds=6), story=story)
    assert outcome.error is None
    assert [event["site"] for event in outcome.events if event["kind"] == "site_restarted"] == ["b"] * (
        "b" in restarted
    )


def many_metrics(weights, ctx):
    return ccwf.Result(metrics={f"class {number}": number for number in range(50)})


def test_a_record_that_outgrows_a_frame_travels_in_pieces_and_arrives_whole(monkeypatch):
    sent, start = [], JobReporter.rejoin
    monkeypatch.setattr(pieces, "PIECE", 1000)
    monkeypatch.setattr(cross_site_eval, "SCORES_AT_ONCE", 3)
    monkeypatch.setattr(
        JobReporter, "rejoin", lambda self, up, busy: start(self, lambda m: sent.append(m) or up(m), busy)
    )
    outcome = run_job(Swarm(), CrossSiteEval(), evaluate=many_metrics)
    rows = outcome.workflows[1]["evaluations"].values()
    assert [[len(score["metrics"]) for score in row.values()] for row in rows] == [[50] * 4] * 3
    assert not any(isinstance(message, protocol.Commit) for message in sent)
    assert max(len(message.data) for message in sent if isinstance(message, pieces.Piece)) == 1000


def test_a_matrix_beyond_the_limit_fails_at_its_first_score(monkeypatch):
    scored = Counter()
    monkeypatch.setattr(cross_site_eval, "MAX_MATRIX", 5000)
    outcome = run_job(
        Swarm(), CrossSiteEval(), evaluate=lambda w, ctx: scored.update([ctx.site]) or many_metrics(w, ctx)
    )
    assert "the 12 scores would take" in outcome.error["message"]
    assert max(scored.values()) == 2, "one in the swarm's round, and one of the matrix"


@pytest.mark.parametrize("seed", range(4))
def test_what_a_site_logs_while_the_server_is_away_stands_once(seed):
    def train(weights, ctx):
        ctx.log("round", ctx.round)
        return add_rank(weights, ctx)

    async def story(federation):
        await federation.committed(0)
        federation.crash("server")
        await asyncio.sleep(30)
        federation.start("server")

    outcome = run_job(Swarm(num_rounds=3), train=train, story=story, task_seconds={"b": 5, "c": 9}, seed=seed)
    logged = sorted((entry["site"], entry["value"]) for entry in outcome.logged)
    assert logged == [(site, round) for site in "abc" for round in range(3)]
