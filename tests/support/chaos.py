"""A deterministic simulation: from a seed, a job, a series of faults, and the checks of what must hold regardless.

python -m tests.support.chaos FIRST LAST    # runs the seeds from FIRST up to LAST
"""

import asyncio
import functools
import hashlib
import random
import sys

import numpy as np

import ccwf
from ccwf.controllers import CrossSiteEval, Cyclic, Swarm
from ccwf.tensors.stored import read_stored
from tests.support.federation import run_job

SITES, ROUNDS = ("a", "b", "c", "d"), 4
COMPLETED = "FINISHED:COMPLETED"


def train(weights, ctx):
    """`marks` shows whose update went into which round, and `w` depends on every earlier task through `state`."""
    rank = ctx.sites.index(ctx.site)
    ctx.state["momentum"] = 0.5 * ctx.state.get("momentum", 0) + weights["w"][:4] + ctx.state.get("scored", 0)
    weights["marks"][ctx.round, rank] += 1
    weights["w"] += np.random.default_rng(ctx.seed).random() + ctx.state["momentum"].sum() / 100
    return ccwf.Result(weights=weights, examples=rank + 1)


def evaluate(weights, ctx):
    ctx.state["scored"] = ctx.state.get("scored", 0) + 1
    return ccwf.Result(metrics={"m": (0, 3, 1, 2)[ctx.round], "w": weights["w"][0]})


def run(kind, sites, size, min_clients=0, **options):
    def model(ctx):
        return {"w": np.zeros(size), "marks": np.zeros((ROUNDS, len(SITES)))}

    workflows = kind(num_rounds=ROUNDS, key_metric="m", min_clients=min_clients), CrossSiteEval(min_clients=min_clients)
    return run_job(*workflows, sites=sites, model=model, train=train, evaluate=evaluate, **options)


fault_free = functools.cache(run)


def simulate(seed):
    """Raises an AssertionError if a promise is broken. Returns the outcome, and the faults that were injected."""
    rng, faults, recorded = random.Random(seed), [], []
    kind, sites, size = rng.choice([Swarm, Cyclic]), SITES[: rng.choice([3, 4])], rng.choice([4, 4, 9000])
    min_clients = rng.choice([0, 2])
    # A strict job fails when a site is away for long or its process is killed, and must then survive a resume.
    doomed, may_fail = rng.choice(sites) if rng.random() < 0.3 else None, not min_clients and rng.random() < 0.3

    async def fault(federation):
        network, who = federation.network, rng.choice([*sites, "server"])
        what = rng.choice(
            ["crash", "crash", "partition", "noise", "blackout"] + ["kill"] * bool(min_clients or may_fail)
        )
        seconds = rng.choice([0, 0.01, 0.3, 5, 20])
        faults.append((what, who, seconds))
        if what == "kill" and who != "server" and kills.count(who) < 3:
            kills.append(who)
            federation.kill_process(who)
        elif what in ("crash", "blackout"):
            victims = [name for name in ([who] if what == "crash" else [*sites, "server"]) if name not in dead]
            federation.crash(*victims)
            for name in rng.sample(victims, len(victims)):
                await asyncio.sleep(seconds / len(victims))
                federation.start(name)
        elif what == "partition":
            network.cut.add(who)
            await asyncio.sleep(seconds)
            network.cut.discard(who)
        elif what == "noise":
            network.noise = 0.1
            await asyncio.sleep(seconds)
            network.noise = 0

    kills, dead = [], set()

    async def story(federation):
        federation.on_save = functools.partial(check_commit, federation, recorded)
        steps = rng.randint(1, 6)
        doom_at = rng.randrange(steps)
        for step in range(steps):
            await asyncio.sleep(rng.uniform(0, 0.9))
            if step == doom_at and doomed and (min_clients or may_fail):
                faults.append(("death", doomed, None))
                dead.add(doomed)
                federation.crash(doomed)
                await asyncio.sleep(rng.choice([0, 92]))
            await fault(federation)
            await asyncio.sleep(rng.choice([0, 0, 3]))
        if dead and min_clients and rng.random() < 0.5:
            federation.start(dead.pop())
        await federation.until(lambda: federation.over)
        if failure := federation.events[-1].failure:
            assert may_fail, f"the job failed: {failure}"
            federation.start(*sites)
            federation.resume()

    outcome = run(kind, sites, size, min_clients, story=story, seed=seed)
    assert outcome.status == COMPLETED, f"the job failed: {outcome.error}"
    check_history(kind, sites, outcome, recorded)
    if not min_clients:
        expected = fault_free(kind, sites, size)
        assert outcome.models == expected.models, "a strict job's models differ from the fault-free ones"
        assert outcome.workflows[1] == expected.workflows[1], "its evaluations differ from the fault-free ones"
    return outcome, faults


def check_commit(federation, recorded, ledger):
    """Whenever the server stores anything: each checkpoint that it relies on is whole, on two disks."""
    for kept in filter(None, (ledger.checkpoint, ledger.last, ledger.best)):
        assert len(set(kept.holders)) == 2, "a checkpoint has one holder"
        for holder in kept.holders:
            path = federation.directory / holder / "recovery" / f"checkpoint-v{kept.view}-r{kept.round}"
            assert path.exists(), f"{holder} does not have the checkpoint of round {kept.round}"
            read_stored(path, kept.digest)
    recorded[:] = [event.round for event in federation.events if isinstance(event, ccwf.RoundFinished)]
    assert recorded == list(range(len(recorded))), f"a committed round was lost, or done again: {recorded}"
    if ledger.outcome is not None and ledger.outcome.failure is None:
        for which, model in ledger.files.items():
            for site in model.sites:
                found = (federation.directory / site / "models" / f"{which}.safetensors").read_bytes()
                assert hashlib.sha256(found).hexdigest() == model.sha256, f"{site} does not have the {which} model"


def check_history(kind, sites, outcome, recorded):
    """The models hold exactly the updates that the result lists, once each, in their own rounds."""
    assert recorded == list(range(ROUNDS)), f"rounds are missing: {recorded}"
    marks = np.zeros((ROUNDS, len(SITES)))
    for entry in outcome.rounds:
        assert sorted([*entry["contributors"], *entry["absent"]]) == list(sites), "a site is unaccounted for"
        ranks = [sites.index(site) for site in entry["contributors"]]
        marks[entry["round"], ranks] = (np.array(ranks) + 1) / (sum(ranks) + len(ranks)) if kind is Swarm else 1
    assert np.allclose(outcome.model()["marks"], marks), "an update counts twice, not at all, or in the wrong round"
    marks[outcome.workflows[0]["best"]["round"] + 1 :] = 0
    assert np.allclose(outcome.model("best")["marks"], marks), "best is not the model of its round"


if __name__ == "__main__":
    first, last = map(int, sys.argv[1:])
    failed = injected = 0
    for seed in range(first, last):
        try:
            injected += len(simulate(seed)[1])
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {error!r:.400}", flush=True)
    print(f"{last - first - failed} seeds passed with {injected} faults, {failed} failed")
    sys.exit(bool(failed))
