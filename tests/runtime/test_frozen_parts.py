"""Jobs that train adapters on a frozen base: what travels, what is written, and that no result depends on it."""

import importlib.util
import math
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest

import ccwf
from ccwf.controllers import CrossSiteEval, Cyclic, FedAvg, Swarm
from ccwf.executors import FunctionExecutor
from ccwf.integrations.nvflare.filters.steps import ExcludeVars
from ccwf.tensors import snapshot_file
from ccwf.tensors.frozen import split_model
from ccwf.tensors.layout import numpy_dtype
from ccwf.workflow.filters import TaskFilters
from tests.end_to_end.harness import ROOT
from tests.support.federation import SITES, run_job
from tests.support.same_model import tensor_digest

BASE = 4 * 200_000  # bytes
ADAPTERS = ("a.lora", "m.lora")
STEP = dict.fromkeys(SITES, 1)


def adapters(ctx, size=9000):
    random = np.random.default_rng(0)
    return {name: random.normal(size=size).astype(np.float32) for name in ADAPTERS}


def with_base(ctx, size=9000):
    """The adapters' bytes lie between those of frozen tensors."""
    random = np.random.default_rng(1)
    base = {name: random.normal(size=BASE // 8).astype(np.float32) for name in ("b.base", "z.base")}
    return base | adapters(ctx, size)


def small(ctx):
    return with_base(ctx, size=10)


def awkward(ctx):
    random = np.random.default_rng(2)
    embedding = random.normal(size=(200, 100)).astype(numpy_dtype("bfloat16"))
    return adapters(ctx, 50) | {
        "embedding": embedding,
        "head": embedding,
        "b.base": random.normal(size=12_000).astype(np.float32),
        "z.base": random.integers(99, size=12_000) / 8,  # whose weighted mean with themselves is exact
        "mask": np.array([0, -np.inf, -0.0], np.float32),
        "steps": np.array(2**60 + 1),
        "bn.running_mean": np.zeros(4, np.float32),
    }


def training(names_in=lambda round: ADAPTERS, difference=False):
    def train(weights, ctx):
        random = np.random.default_rng(ctx.seed)
        changes = {name: random.normal(size=weights[name].shape) for name in names_in(ctx.round)}
        trained = {name: change if difference else weights[name] + change for name, change in changes.items()}
        return ccwf.Result(weights=trained, examples=ctx.sites.index(ctx.site) + 1, difference=difference)

    return train


def evaluate(weights, ctx):
    total = sum(float(np.nan_to_num(value.astype(float), neginf=0).sum()) for value in weights.values())
    return ccwf.Result(examples=1, metrics={"sum": total, "early": -ctx.round})


def run(*controllers, model=with_base, train=training(), **options):  # noqa: B008
    return run_job(*controllers, model=model, train=train, evaluate=evaluate, **options)


def digests(outcome):
    assert outcome.error is None, outcome.error
    return {site: {name: tensor_digest(model) for name, model in own.items()} for site, own in outcome.files.items()}


def whole_models():
    """The engine then sends, sums and stores every tensor."""
    return patch.object(split_model, "MIN_FROZEN", math.inf)


def gossip():
    spec = importlib.util.spec_from_file_location("gossip_under_test", ROOT / "jobs/gossip/gossip.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.GossipClient


class ByHandClient(ccwf.ClientSideController):
    """It computes each round's model as a dict, which knows nothing of frozen parts."""

    async def run(self):
        leader = self.sites[0]
        if self.site == leader:
            await self.send(self.sites, "start", await self.starting_model())
        model = await self.receive("start", leader)
        for round in self.rounds:
            await self.send(leader, ("update", round), await self.train(model, round))
            if self.site == leader:
                updates = await self.gather(("update", round), self.sites)
                each = [await update.model.weights() for update in updates.values()]
                median = {name: np.median([weights[name] for weights in each], axis=0) for name in each[0]}
                await self.send(self.sites, ("model", round), ccwf.Model(median))
                await self.commit(round, median, ccwf.Round(contributors={s: u.score for s, u in updates.items()}))
            model = await self.receive(("model", round), leader)


class ByHand(ccwf.ServerSideController):
    client = ByHandClient
    task_name_prefix: str = "by_hand"

    def needs(self):
        return {"model", "train"}


class Gossip(ByHand):
    client = gossip()


WORKFLOWS = {
    "swarm": lambda: [Swarm(num_rounds=4)],
    "swarm with state": lambda: [Swarm(num_rounds=4, strategy="fedadam", clip_norm=1)],
    "swarm with an aggregator that does not train": lambda: [Swarm(num_rounds=4, train_clients=["b", "c"])],
    "cyclic": lambda: [Cyclic(num_rounds=4)],
    "fedavg": lambda: [FedAvg(num_rounds=4)],
    "fedavg with state": lambda: [FedAvg(num_rounds=4, strategy="fedavgm")],
    "evaluation": lambda: [Swarm(num_rounds=2, key_metric="early"), CrossSiteEval()],
    "gossip": lambda: [Gossip(num_rounds=4)],
    "by hand": lambda: [ByHand(num_rounds=4)],
}


def measure(controllers, model, **options):
    """Run a job, and return its outcome, the bytes that each site was sent, and the bytes written by kind of file."""
    received = Counter()
    written = Counter()
    write = snapshot_file.SnapshotFile.write

    def counted_write(self, path):
        digest = write(self, path)
        written[path.name.partition("-")[0]] += path.stat().st_size
        return digest

    async def story(federation):
        await federation.until(lambda: federation.over)
        for frame in federation.network.seen:
            received[frame.receiver] += len(frame.header) + len(frame.body)

    with patch.object(snapshot_file.SnapshotFile, "write", counted_write):
        return run(*controllers, model=model, story=story, **options), received, written


@pytest.mark.parametrize("name", WORKFLOWS)
def test_the_base_reaches_each_participant_and_its_disk_once_and_all_else_follows_the_adapters(name):
    outcome, received, written = measure(WORKFLOWS[name](), with_base)
    alone, received_alone, written_alone = measure(WORKFLOWS[name](), adapters)
    assert tensor_digest(outcome.model()) == tensor_digest(with_base(None) | alone.model())
    for site in received_alone:
        assert received[site] - BASE <= 1.1 * received_alone[site]
    assert BASE < written.pop("frozen") < (len(SITES) + 0.1) * BASE
    assert written.total() <= 1.1 * written_alone.total()


@pytest.mark.parametrize("returned", [("b.base",), ("b.base", "z.base")], ids=["a part", "all"])
def test_what_a_filter_keeps_back_is_frozen_too(returned):
    filters = TaskFilters(returned={"train": [ExcludeVars(pattern="base")]})
    train = training(lambda round: (*ADAPTERS, *returned))
    with patch.object(FunctionExecutor, "_filters_of", lambda self, site: filters):
        outcome, received, _ = measure([Swarm(num_rounds=3)], with_base, train=train)
    assert digests(outcome) == digests(run(Swarm(num_rounds=3)))
    assert BASE < max(received.values()) < 2 * BASE


@pytest.mark.parametrize("local", [["a.lora"], ["*.lora"], ["b.base"]], ids=str)
def test_local_tensors_may_be_trained_or_left_out_beside_a_frozen_part(local):
    split, received, _ = measure([Swarm(num_rounds=3), CrossSiteEval()], small, local=local)
    with whole_models():
        assert digests(split) == digests(run(Swarm(num_rounds=3), CrossSiteEval(), model=small, local=local))
    assert max(received.values()) < 1.1 * BASE


SCHEDULES = {
    "always frozen": lambda round: (*ADAPTERS, "bn.running_mean"),
    "thawed one by one": lambda round: (*ADAPTERS, "b.base", "embedding", "z.base")[: 2 + round],
    "frozen after a round": lambda round: ADAPTERS if round else (*ADAPTERS, "b.base"),
    "in turns": lambda round: (ADAPTERS[round % 2],),
}


class Decaying(ccwf.Strategy):
    """Its state depends on the model's values, and so is not the same for all numbers that do not change."""

    slots = ("pull",)

    def apply(self, current, reduced, state, step):
        state["pull"] = 0.5 * state["pull"] + 0.01 * current
        return reduced - state["pull"]


@pytest.mark.parametrize(
    ("schedule", "arguments", "difference"),
    [
        ("always frozen", {}, False),
        ("always frozen", {"strategy": "median"}, True),
        ("always frozen", {"strategy": "fedyogi", "clip_norm": 2}, True),
        ("thawed one by one", {"strategy": "fedadam"}, False),
        ("thawed one by one", {"strategy": f"{__name__}:Decaying"}, False),
        ("frozen after a round", {"strategy": "fedavgm"}, False),
        ("in turns", {"strategy": "fedadam"}, False),
        ("in turns", {"clip_norm": 2}, False),
    ],
)
def test_the_results_are_those_of_a_job_that_sends_and_sums_everything(schedule, arguments, difference):
    def run_it():
        swarm = Swarm(num_rounds=4, key_metric="early", **arguments)
        return run(swarm, CrossSiteEval(), model=awkward, train=training(SCHEDULES[schedule], difference))

    split = run_it()
    with whole_models():
        whole = run_it()
    assert digests(split) == digests(whole)
    assert split.workflows[1] | {"seconds": 0} == whole.workflows[1] | {"seconds": 0}
    assert {w["message"] for w in split.warnings} == {w["message"] for w in whole.warnings}
    assert split.model()["mask"].tobytes() == awkward(None)["mask"].tobytes()


@pytest.mark.parametrize("workflow", [Swarm, FedAvg])
@pytest.mark.parametrize("lost", [["a"], ["b", "c"], [*SITES, "server"]], ids="".join)
def test_a_strict_job_has_the_same_bytes_after_restarts(workflow, lost):
    async def story(federation):
        await federation.committed(1)
        federation.crash(*lost)
        federation.start(*lost)

    def run_it(story=None):
        return run(workflow(num_rounds=4, strategy="fedadam"), model=small, task_seconds=STEP, story=story)

    assert digests(run_it(story)) == digests(run_it())


def test_an_update_of_the_first_round_is_not_trained_again_when_the_first_model_comes_split():
    calls = Counter()

    def train(weights, ctx):
        calls[ctx.site, ctx.round] += 1
        federations[0].changed.set()
        return training()(weights, ctx)

    async def story(federation):
        federations.append(federation)
        await federation.until(lambda: calls["b", 0])
        federation.crash("c")
        federation.start("c")

    federations = []
    outcome = run(Swarm(num_rounds=2), model=small, train=train, task_seconds={"a": 1, "b": 2, "c": 9}, story=story)
    assert (outcome.error, len(outcome.events) > 0) == (None, True)
    assert set(calls.values()) == {1}


def test_a_site_that_joins_late_fetches_the_base_once_and_its_sender_records_that():
    async def story(federation):
        federation.crash("c")
        await federation.committed(1)
        federation.start("c")

    outcome = run(Swarm(num_rounds=8, min_clients=2), model=small, task_seconds=STEP, story=story, records=True)
    assert "c" not in outcome.rounds[0]["contributors"]
    assert "c" in outcome.rounds[-1]["contributors"]
    assert outcome.files["c"]["last"]["z.base"].tobytes() == small(None)["z.base"].tobytes()
    large = [entry for entries in outcome.sent.values() for entry in entries if entry.bytes >= BASE]
    assert sorted((entry.to, "frozen tensors" in entry.about) for entry in large) == [("b", False), ("c", True)]


def frozen_files(federation, site):
    return list((federation.directory / site / "recovery").glob("frozen-*"))


def damage(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.unlink()  # it may be mapped
    path.write_bytes(data)


@pytest.mark.parametrize("harm", [damage, lambda path: path.unlink()], ids=["damaged", "deleted"])
def test_a_harmed_frozen_file_is_replaced_by_the_other_holders(harm):
    async def story(federation):
        await federation.committed(1)
        federation.crash(*SITES)
        harm(*frozen_files(federation, federation.ledger.checkpoint.holders[0]))
        federation.start(*SITES)
        await federation.until(lambda: federation.over)
        for path in federation.directory.glob("*/recovery/checkpoint-*"):
            snapshot_file.read_snapshot(path)

    def run_it(story=None):
        return run(Swarm(num_rounds=5), model=small, task_seconds=STEP, story=story)

    assert digests(run_it(story)) == digests(run_it())


def test_later_checkpoints_do_not_depend_on_a_frozen_file_that_was_harmed_while_the_job_ran():
    async def story(federation):
        await federation.committed(2)
        for site in SITES:
            damage(*frozen_files(federation, site))

    outcome = run(Swarm(num_rounds=6), model=small, task_seconds=STEP, story=story)
    assert outcome.model()["z.base"].tobytes() == small(None)["z.base"].tobytes()


def test_frozen_files_that_no_checkpoint_needs_are_deleted():
    async def story(federation):
        await federation.until(lambda: federation.over)
        counts.extend(len(frozen_files(federation, site)) for site in SITES)

    counts = []
    train = training(lambda round: (ADAPTERS[round % 2],))
    outcome = run(Swarm(num_rounds=12, key_metric="early"), model=small, train=train, story=story)
    assert (outcome.models["best"]["round"], outcome.model("best").keys()) == (0, small(None).keys())
    assert 1 <= max(counts) <= 3


def test_the_description_of_an_update_with_a_frozen_part_is_recorded_as_a_score():
    outcome = run(Swarm(num_rounds=2, shards="all"), records=True)
    described = [entry for sent in outcome.sent.values() for entry in sent if entry.about == "update's description"]
    assert described and {entry.kind for entry in described} == {"score"}
