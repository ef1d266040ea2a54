"""A deterministic simulation: from a seed, a job, a series of faults, and the checks of what must hold regardless.

python -m tests.support.chaos FIRST LAST    # runs the seeds from FIRST up to LAST
"""

import asyncio
import functools
import gc
import hashlib
import itertools
import random
import sys
from collections import Counter, namedtuple
from contextlib import nullcontext

import numpy as np

import ccwf
from ccwf.controllers import CrossSiteEval, Cyclic, Swarm
from ccwf.storage.checkpoint_file import read_checkpoint
from ccwf.storage.receipts import read_receipt
from tests.support.federation import run_job
from tests.support.invariants import checked_supervisors, raise_first
from tests.support.secure_watch import watching_releases

SITES, ROUNDS = ("a", "b", "c", "d"), 4
FROZEN_FROM = 1_000_000  # from this seed on, the model has a tensor that the updates leave out
BITS_FROM = 2_000_000  # a swarm with `bits`. From here on, only every other seed has that tensor
SECURE_FROM = 3_000_000  # a secure swarm
UNREPEATABLE_FROM = 4_000_000  # one whose code never gives the same result twice
COMPLETED = "FINISHED:COMPLETED"
Fault = namedtuple("Fault", "what who stage")


def train(weights, ctx):
    """`marks` shows whose update went into which round, and `w` depends on every earlier task through `state`."""
    rank = ctx.sites.index(ctx.site)
    ctx.state["momentum"] = 0.5 * ctx.state.get("momentum", 0) + weights["w"][:4] + ctx.state.get("scored", 0)
    weights["marks"][ctx.round, rank] += 1
    weights["w"] += np.random.default_rng(ctx.seed).random() + ctx.state["momentum"].sum() / 100
    weights.pop("frozen", None)
    return ccwf.Result(weights=weights, examples=rank + 1)


def evaluate(weights, ctx):
    ctx.state["scored"] = ctx.state.get("scored", 0) + 1
    return ccwf.Result(metrics={"m": (0, 3, 1, 2)[ctx.round], "w": weights["w"][0]})


def run(kind, sites, size, frozen, shards=1, bits=None, secure=False, min_clients=0, noise=None, **options):
    """`noise` gives a number to add to the first model, and to what each task is given."""

    def disturbed(weights):
        return weights | {"w": weights["w"] + noise()} if noise else weights

    def model(ctx):
        left_out = {"frozen": np.arange(9000.0)} if frozen else {}
        return disturbed({"w": np.zeros(size), "marks": np.zeros((ROUNDS, len(SITES)))} | left_out)

    arguments = {"shards": shards, "bits": bits} if kind is Swarm else {}
    options["train"] = lambda weights, ctx: train(disturbed(weights), ctx)
    options["evaluate"] = lambda weights, ctx: evaluate(disturbed(weights), ctx)
    training = kind(num_rounds=ROUNDS, key_metric="m", min_clients=min_clients, **arguments)
    workflows = training, CrossSiteEval(min_clients=min_clients)
    return run_job(*workflows, sites=sites, model=model, secure=secure, **options)


fault_free = functools.cache(run)


class Story:
    """The faults of one seed. They are spaced in messages, so that the quick steps of a job get their share."""

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.kind, self.sites = rng.choice([Swarm, Cyclic]), SITES[: rng.choice([3, 4])]
        self.size, self.min_clients = rng.choice([4, 4, 9000]), rng.choice([0, 2])
        self.frozen = seed >= FROZEN_FROM
        self.shards = {4: 2, 10: "all"}.get(seed % 12, 1) if self.kind is Swarm else 1
        self.bits, self.secure, self.noise = None, seed >= SECURE_FROM, None
        if seed >= BITS_FROM:
            self.kind, self.frozen, self.shards = Swarm, seed % 2 == 1, rng.choice([1, 2, "all"])
            self.size, self.bits = rng.choice([4, 20_000]), rng.choice([8, 16, 32] + [None] * self.secure)
        if self.secure:
            self.min_clients, self.noise = 0, random.Random(seed).random if seed >= UNREPEATABLE_FROM else None
        self.strikes_last = seed % 20 in (2, 19)  # the job's last steps are too short for chance to find them often
        self.job = (self.kind, self.sites, self.size, self.frozen, self.shards, self.bits, self.secure)
        self.calm = fault_free(*self.job)
        # A strict job fails when a site is away for long or its process is killed, and must then survive a resume.
        self.may_fail = not self.min_clients and rng.random() < 0.3
        self.doomed = rng.choice(self.sites) if rng.random() < 0.3 and (self.min_clients or self.may_fail) else None
        self.faults, self.recorded, self._kills, self._dead = [], [], Counter(), set()

    async def tell(self, federation):
        rng, trace = self.rng, federation.network.trace
        federation.on_save = functools.partial(check_commit, federation, self.recorded)
        if rng.random() < 0.5:  # so that a commit may still be on its way when its view ends
            federation.network.lag = {(site, "server"): rng.choice([0, 0.4]) for site in self.sites}
        marks = sorted(rng.randrange(len(self.calm.trace)) for _ in range(rng.randint(1, 6)))
        if self.strikes_last:
            marks = [len(self.calm.trace) - rng.randrange(8 * len(self.sites))]
        gaps = [rng.choice([b - a, b - a, rng.randrange(30)]) if a else b for a, b in itertools.pairwise([0, *marks])]
        doom_at = rng.randrange(len(gaps))
        for step, gap in enumerate(gaps):  # the short gaps strike a recovery that is under way
            await federation.after_messages(len(trace) + gap)
            if step == doom_at and self.doomed and not federation.over:
                self.faults.append(Fault("death", self.doomed, stage_of(federation)))
                self._dead.add(self.doomed)
                federation.crash(self.doomed)
                await asyncio.sleep(rng.choice([0, 92]))
            if not federation.over:
                await self._strike(federation)
        if self._dead and self.min_clients and rng.random() < 0.5:
            federation.start(self._dead.pop())
        await federation.until(lambda: federation.over)
        if failure := federation.events[-1].failure:
            assert self.may_fail, f"the job failed: {failure}"
            federation.start(*self.sites)
            federation.resume()

    async def _strike(self, federation):
        rng, network, everyone = self.rng, federation.network, [*self.sites, "server"]
        who, seconds = rng.choice(everyone), rng.choice([0, 0.01, 0.3, 5, 20])
        may_kill = bool(self.min_clients or self.may_fail) and who != "server" and self._kills[who] < 3
        what = rng.choice(["crash", "crash", "partition", "noise", "blackout"] + ["kill"] * may_kill)
        self.faults.append(Fault(what, who, stage_of(federation)))
        if what == "kill":
            self._kills[who] += 1
            federation.kill_process(who)
        elif what == "partition":
            network.cut.add(who)
            await asyncio.sleep(seconds)
            network.cut.discard(who)
        elif what == "noise":  # which goes on beside the next faults
            network.noise = 0.1
            asyncio.get_running_loop().call_later(seconds, setattr, network, "noise", 0)
        else:
            victims = [name for name in ([who] if what == "crash" else everyone) if name not in self._dead]
            federation.crash(*victims)
            for name in rng.sample(victims, len(victims)):
                await asyncio.sleep(seconds / len(victims))
                federation.start(name)


def stage_of(federation):
    ledger = federation.ledger
    if ledger.outcome is not None:
        return "stopping"
    step = "end" if ledger.final else f"round {ledger.checkpoint.round + 1 if ledger.checkpoint else 0}"
    return f"{('training', 'evaluation')[min(ledger.workflow, 1)]} {step if ledger.begun else 'config'}"


def simulate(seed):
    """Raises an AssertionError if a promise is broken. Returns the outcome, and the faults that were injected."""
    gc.disable()  # a model is released when it is collected, which must not depend on what ran before
    try:
        story = Story(seed)
        with watching_releases() if story.secure else nullcontext() as released:
            outcome = run(*story.job, story.min_clients, story.noise, story=story.tell, seed=seed)
    finally:
        gc.enable()
    assert outcome.status == COMPLETED, f"the job failed: {outcome.error}"
    check_history(story.kind, story.sites, outcome, story.recorded, story.secure)
    if story.secure:
        released.check_nothing_was_given_twice()
    if not story.min_clients and not story.noise:
        needs_masks = story.secure and story.bits is None  # no other job has those widths
        unshared = fault_free(story.kind, story.sites, story.size, story.frozen, 1, story.bits, needs_masks)
        assert story.calm.models == unshared.models, "the models depend on the number of shards, or on masks"
        assert outcome.models == story.calm.models, "a strict job's models differ from the fault-free ones"
        assert outcome.workflows[1] == story.calm.workflows[1], "its evaluations differ from the fault-free ones"
    return outcome, story.faults


def simulate_with_invariants(seed):
    """For a process of its own. Under pytest, a fixture checks the supervisor's invariants."""
    with checked_supervisors() as errors:
        try:
            return simulate(seed)
        finally:
            raise_first(errors)


def check_commit(federation, recorded, ledger):
    """Whenever the server stores anything: each checkpoint that it relies on is whole, on two disks."""
    for kept in ledger.current():
        assert len(set(kept.holders)) >= 2, "a checkpoint has one holder"
        for holder in kept.holders:
            path = federation.directory / holder / "recovery" / f"checkpoint-v{kept.view}-r{kept.round}"
            assert path.exists(), f"{holder} does not have the checkpoint of round {kept.round}"
            read_checkpoint(path, kept.digest)
    recorded[:] = [event.round for event in federation.events if isinstance(event, ccwf.RoundFinished)]
    assert recorded == list(range(len(recorded))), f"a committed round was lost, or done again: {recorded}"
    if ledger.outcome is not None and ledger.outcome.failure is None:
        for which, model in ledger.files.items():
            for site in model.sites:
                found = (federation.directory / site / "models" / f"{which}.safetensors").read_bytes()
                receipt = read_receipt(federation.directory / site, which)
                agreed = (hashlib.sha256(found).hexdigest(), model.digest) == (receipt.sha256, receipt.digest)
                assert agreed, f"{site} does not have the {which} model"


def check_history(kind, sites, outcome, recorded, secure):
    """The models hold exactly the updates that the result lists, once each, in their own rounds."""
    assert recorded == list(range(ROUNDS)), f"rounds are missing: {recorded}"
    marks = np.zeros((ROUNDS, len(SITES)))
    for entry in outcome.rounds:
        contributors = sites if secure else entry["contributors"]
        assert sorted([*contributors, *entry["absent"]]) == list(sites), "a site is unaccounted for"
        ranks = [sites.index(site) for site in contributors]
        marks[entry["round"], ranks] = (np.array(ranks) + 1) / (sum(ranks) + len(ranks)) if kind is Swarm else 1
    assert np.allclose(outcome.model()["marks"], marks), "an update counts twice, not at all, or in the wrong round"
    marks[outcome.workflows[0]["best"]["round"] + 1 :] = 0
    assert np.allclose(outcome.model("best")["marks"], marks), "best is not the model of its round"


def main(first, last):
    failed, stages, traces = 0, Counter(), hashlib.sha256()
    for seed in range(first, last):
        try:
            outcome, faults = simulate_with_invariants(seed)
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {error!r:.400}", flush=True)
        else:
            stages.update(fault.stage for fault in faults)
            traces.update(repr(outcome.trace).encode())
    for stage, count in sorted(stages.items()):
        print(f"{count:6} faults in {stage}")
    print(f"trace {traces.hexdigest()[:16]}")
    print(f"{last - first - failed} seeds passed with {stages.total()} faults, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
