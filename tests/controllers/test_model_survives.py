"""A model comes out of a job as it went in: its order, ties, dtypes, buffers, constants and extra state."""

import asyncio
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import ccwf
from ccwf.controllers import Cyclic, FedAvg, Swarm
from ccwf.tensors import average
from ccwf.tensors.packed import pack
from tests.support import federation
from tests.support.federation import SITES, run_job

STRATEGIES = ["fedavg", "fedavgm", "fedadam", "fedyogi", "median", "trimmed_mean"]
SETTINGS = [{"strategy": name} for name in STRATEGIES] + [{"clip_norm": 0.1}, {"strategy": "fedadam", "clip_norm": 0.1}]
every_setting = pytest.mark.parametrize(
    "settings", SETTINGS, ids=lambda settings: "-".join(map(str, settings.values()))
)
MEAN_RANK = 14 / 6  # of sites 1, 2 and 3, each with as many examples
FROZEN = np.array([0.1, -0.0, 1 / 3, 1e-300, 7e22])
MASK = np.array([0, -np.inf, np.inf], np.float32)


def rank(ctx):
    return ctx.sites.index(ctx.site) + 1


def messages(outcome):
    return {warning["message"] for warning in outcome.warnings}


def with_buffers(monkeypatch, *patterns):
    make = federation.LoadedJob
    monkeypatch.setattr(federation, "LoadedJob", lambda **fields: replace(make(**fields), buffers=patterns))


async def blackout(federation):
    await federation.committed(0)
    federation.crash(*SITES, "server")
    await asyncio.sleep(1)
    federation.start("server", *SITES)


@every_setting
@pytest.mark.parametrize("difference", [False, True])
def test_buffers_are_averaged_plainly_and_what_no_site_changes_keeps_its_bytes(settings, difference, monkeypatch):
    monkeypatch.setattr(average, "BLOCK", 4)  # so that tensors begin and end within blocks, and span several
    buffers = ["bn.running_var", "batch_normalization/moving_variance:0", "moco.queue"]
    constants = {"same": FROZEN, "left out": FROZEN.copy(), "mask": MASK, "empty": np.zeros((0, 2))}

    def model(ctx):
        others = {"w": np.zeros(5), "steps.num_batches_tracked": np.array(0), "low": np.array(np.inf, "f4")}
        return others | {name: np.full(3, 100.0) for name in buffers} | constants

    def train(weights, ctx):
        trained = weights | {name: np.full(3, rank(ctx) / (ctx.round + 1)) for name in buffers}
        trained |= {"w": weights["w"] + rank(ctx), "steps.num_batches_tracked": np.array(rank(ctx) ** 3)}
        del trained["left out"]
        if difference:
            with np.errstate(invalid="ignore"):
                trained = {name: value - weights[name] for name, value in trained.items()}
        elif ctx.site != "a" and ctx.round == 1:  # as an observer of ranges does, which site a's data never reaches
            trained["low"] = np.float32(rank(ctx))
        return ccwf.Result(weights=trained, examples=rank(ctx), difference=difference)

    def only_w(weights, ctx):
        return ccwf.Result(weights={"w": weights["w"] + rank(ctx)}, examples=rank(ctx))

    alone = run_job(Swarm(num_rounds=2, **settings), model=lambda ctx: {"w": np.zeros(5)}, train=only_w).model()
    with_buffers(monkeypatch, "*.queue")
    found = run_job(Swarm(num_rounds=2, **settings), model=model, train=train).model()
    assert list(found) == list(model(None))
    assert [found[name][0] for name in buffers] == pytest.approx([MEAN_RANK / 2] * 3)
    assert found["steps.num_batches_tracked"] == round((1 + 16 + 81) / 6)
    assert {name: found[name].tobytes() for name in constants} == {n: v.tobytes() for n, v in constants.items()}
    assert found["w"] == pytest.approx(alone["w"]), "nor do buffers count in the norm"
    assert found["low"] == pytest.approx(np.inf if difference else 13 / 5)


def test_a_tensor_that_is_frozen_later_gets_no_more_momentum():
    def train(weights, ctx):
        return ccwf.Result(weights={"early": weights["early"] + (ctx.round == 0), "w": weights["w"] + 1})

    first = {"early": np.zeros(1), "w": np.zeros(1)}
    found = run_job(FedAvg(num_rounds=2, strategy="fedavgm"), model=lambda ctx: first, train=train).model()
    assert (found["early"][0], found["w"][0]) == (1, pytest.approx(2.9))


@pytest.mark.filterwarnings("ignore")  # PyTorch deprecates this kind of quantisation
def test_the_statistics_of_pytorchs_own_layers_are_known_in_a_state_dict():
    net = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2))
    net.qconfig = torch.ao.quantization.get_default_qat_qconfig()
    net = torch.ao.quantization.prepare_qat(net)
    net.append(nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)))
    net.append(nn.utils.weight_norm(nn.Linear(2, 2)))
    known = {tensor.name for tensor in pack(net.state_dict()).layout.tensors if tensor.buffer}
    assert known == {name for name, _ in net.named_buffers()}


def test_a_pattern_that_matches_nothing_fails_the_job(monkeypatch):
    with_buffers(monkeypatch, "*.queue")
    assert "'*.queue', which matches no tensor" in run_job(Swarm()).error["message"]


@pytest.mark.parametrize("name", [None, "{}", "arr_{}"])
@pytest.mark.parametrize(
    "vectors",
    ["bias scale offset mean variance", "offset mean variance", "scale offset mean variance " * 2 + "slope"],
)
def test_batch_norm_is_recognised_in_a_model_without_names(name, vectors):
    kinds = vectors.split()
    first = [np.ones((2, 3)), *(np.full(3, float(kind in ("scale", "variance"))) for kind in kinds)]
    if name:
        first = {name.format(index): array for index, array in enumerate(first)}

    def train(weights, ctx):
        kernel, *others = weights.values()
        trained = [value / 10 if kind == "variance" else value for kind, value in zip(kinds, others, strict=True)]
        return ccwf.Result(weights=[kernel + 1, *trained], examples=3)

    outcome = run_job(Swarm(num_rounds=2, strategy="fedavgm"), model=lambda ctx: first, train=train)
    kernel, *others = outcome.model().values()
    variances = [value[0] for kind, value in zip(kinds, others, strict=True) if kind == "variance"]
    assert (kernel[0, 0], variances) == (pytest.approx(3.9), pytest.approx([0.01] * kinds.count("variance")))
    assert "look like BatchNorm's" in messages(outcome).pop()


@every_setting
def test_sites_that_widen_a_tensor_at_different_times_give_what_a_wide_model_does(settings, monkeypatch):
    monkeypatch.setattr(average, "CHUNK", 24)
    names = ["a", "b", "c", "d"]

    def train(weights, ctx):
        """Only site b widens, in the second round. The first round's steps are exact in half precision."""
        trained = {name: np.full_like(weights[name], k + rank(ctx) * (ctx.round + 1)) for k, name in enumerate(names)}
        if ctx.site == "b" and ctx.round > 0:
            trained["c"] = trained["c"].astype(np.float32) + np.float32(1e-3)
        return ccwf.Result(weights=trained)

    def run(dtypes):
        first = {name: np.ones(9, dtype) for name, dtype in zip(names, dtypes, strict=True)}
        outcome = run_job(Swarm(num_rounds=3, **settings), model=lambda ctx: first, train=train)
        assert outcome.models["last"]["sites"] == list(SITES)
        return outcome.model()

    found = run(["f2", "f4", "f2", "f2"])
    wide = run(["f4"] * 4)
    assert [value.dtype for value in found.values()] == ["f2", "f4", "f4", "f2"]
    for name in names:
        assert found[name] == pytest.approx(wide[name], rel=3e-3)


@pytest.mark.parametrize("workflow", [Swarm, Cyclic, FedAvg])
def test_small_steps_from_a_bfloat16_checkpoint_add_up(workflow):
    def train(weights, ctx):
        return ccwf.Result(weights={"w": weights["w"].astype(np.float32) + 2**-12})

    first = {"w": np.ones(2, ml_dtypes.bfloat16)}
    found = run_job(workflow(num_rounds=2), model=lambda ctx: first, train=train).model()["w"]
    assert (found.dtype, found[0]) == ("f4", 1 + (6 if workflow is Cyclic else 2) * 2**-12)


@pytest.mark.parametrize("workflow", [Swarm, FedAvg])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("share", [{"strategy": {"use": "fedavgm", "lr": 0.2, "momentum": 0}}, {"clip_norm": 0.2}])
def test_steps_that_are_too_small_for_half_precision_add_up(workflow, dtype, share):
    """Numbers are 1 apart from `start` on. The sites add 1, of which a round takes a fifth."""
    start = 1 / float(ml_dtypes.finfo(dtype).eps)
    first = {"w": np.full(1, start, dtype), "frozen": np.full(1, 0.1, dtype)}

    def train(weights, ctx):
        return ccwf.Result(weights=weights | {"w": weights["w"] + dtype(1)})

    outcome = run_job(workflow(num_rounds=5, **share), model=lambda ctx: first, train=train, story=blackout)
    found = outcome.model()
    assert (found["w"].dtype, float(found["w"][0]), found["frozen"]) == (dtype, start + 1, first["frozen"])


def test_a_float32_model_that_converges_stays_float32():
    def train(weights, ctx):
        return ccwf.Result(weights={"w": 0.1 + (weights["w"].astype(np.float64) - 0.1) / 1000})

    outcome = run_job(Swarm(num_rounds=5), model=lambda ctx: {"w": np.ones(2, "f4")}, train=train)
    assert (outcome.model()["w"].dtype, outcome.model()["w"][0]) == ("f4", np.float32(0.1))


def test_a_float32_model_that_could_never_move_is_widened():
    def train(weights, ctx):
        return ccwf.Result(weights={"w": weights["w"].astype(np.float64) + 1})

    outcome = run_job(Swarm(num_rounds=3), model=lambda ctx: {"w": np.full(2, 2**26, "f4")}, train=train)
    assert outcome.model()["w"].tolist() == [2**26 + 3] * 2


def test_a_model_that_training_never_changes_gets_a_warning():
    outcome = run_job(Swarm(), train=lambda weights, ctx: ccwf.Result(weights=weights, examples=3))
    assert messages(outcome) == {"training returned the model unchanged"}
    assert messages(run_job(Swarm())) == set()


class Network(nn.Module):
    """A little of each kind of layer that a real architecture has."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(7, 4)
        self.lstm = nn.LSTM(4, 4)
        self.mix = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        self.norm = nn.BatchNorm1d(4, momentum=0.9)
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("mask", torch.tensor([0.0] * 6 + [-torch.inf]))
        self.register_buffer("seen", torch.zeros(()))
        self.notes = None

    def forward(self, tokens):
        return self.head(self.norm(self.mix(self.lstm(self.embed(tokens))[0]))) + self.mask

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def train_network(weights, ctx):
    net = Network()
    net.load_state_dict(ccwf.to_torch(weights))
    assert (net.norm.running_var > 0).all()
    tokens = torch.randint(6, (8,), generator=torch.Generator().manual_seed(ctx.seed))
    nn.functional.cross_entropy(net(tokens), tokens).backward()
    torch.optim.SGD(net.parameters(), lr=0.1).step()
    net.seen += rank(ctx)
    calls = (net.notes or {"calls": 0})["calls"] + 6 * rank(ctx)
    net.notes = {"unit": "mm", "dtype": torch.float16, "calls": calls, "peak": torch.tensor([6.0 * rank(ctx)])}
    trained = {name: value for name, value in net.state_dict().items() if name != "head.weight"}
    return ccwf.Result(weights=trained, examples=rank(ctx))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_network_comes_out_whole_and_never_has_a_negative_variance(strategy):
    setting = {"use": strategy} | ({"lr": 0.3} if strategy in ("fedadam", "fedyogi") else {})
    outcome = run_job(Swarm(num_rounds=3, strategy=setting), model=lambda ctx: Network(), train=train_network)
    found = outcome.model()
    net = Network()
    assert list(found) == list(net.state_dict())
    assert found["head.weight"] is found["embed.weight"]
    assert not np.array_equal(found["head.weight"], net.head.weight.detach())
    net.load_state_dict(ccwf.to_torch(found))
    assert (net.norm.running_var > 0).all()
    assert (net.seen.item(), net.mask[-1]) == (pytest.approx(3 * MEAN_RANK), -torch.inf)
    assert net.notes == {"unit": "mm", "dtype": torch.float16, "calls": 42, "peak": torch.tensor([14.0])}


def test_a_network_is_the_same_after_a_crash_of_every_machine():
    calm, crashed = (
        run_job(Swarm(num_rounds=3, strategy="fedavgm"), model=lambda ctx: Network(), train=train_network, story=story)
        for story in (None, blackout)
    )
    assert (crashed.error, crashed.models) == (None, calm.models)


def test_extra_state_that_has_no_average_is_refused_by_name():
    def train(weights, ctx):
        return ccwf.Result(weights={"w": weights["w"] + 1, "_extra_state": "cm" if ctx.site == "b" else "mm"})

    outcome = run_job(Swarm(), model=lambda ctx: {"w": np.zeros(1), "_extra_state": "mm"}, train=train)
    assert "the update of b was refused: the extra state '_extra_state' differs" in outcome.error["message"]


class ByHandClient(ccwf.ClientSideController):
    async def run(self):
        if self.site == self.starting_site:
            weights = await (await self.starting_model()).weights()
            trained = await (await self.train(weights, 0)).model.weights()
            await self.commit(0, trained, final=True)


class ByHand(ccwf.ServerSideController):
    client = ByHandClient


def test_a_workflow_that_computes_with_dicts_keeps_ties_and_constants():
    first = dict.fromkeys("ab", torch.zeros(1)) | {"mask": MASK}
    outcome = run_job(ByHand(), model=lambda ctx: first, train=lambda weights, ctx: ccwf.Result(weights={"a": [1.0]}))
    assert (outcome.model()["b"][0], outcome.model()["mask"].tobytes()) == (1, MASK.tobytes())
