"""`dp_sgd` in a federation in memory. The noise is replaced by known numbers, so a plain computation can follow."""

import math

import numpy as np
import pytest

import ccwf
from ccwf.controllers.dp_sgd import DpSgd
from ccwf.runtime.sums import private_input
from ccwf.storage.sum_journal import PaymentEntry, SumJournal
from ccwf.tensors.frozen.split_model import SplitModel
from ccwf.tensors.model import source_of
from ccwf.testing import Restart, run_workflow
from ccwf.testing.clock import run

SITES = ("site-1", "site-2", "site-3")
ROWS = {"site-1": 300, "site-2": 90, "site-3": 0}
ARGUMENTS = {"epsilon": 4, "clip": 1.5, "lr": 0.5, "num_rounds": 3, "trainable": ["head.*"]}
RHO = ccwf.PrivacyCost(4, 1e-5).rho
BASE = np.random.default_rng(0).normal(size=20_000).astype(np.float32)


def known_noise(size, sigma=1):
    """In units of sigma. It is the same at each site and in each round."""
    return sigma * (np.arange(size) % 3 + 1) * (-1) ** np.arange(size)


@pytest.fixture
def noise(monkeypatch):
    monkeypatch.setattr(private_input, "discrete_gaussian", known_noise)


def first_model(ctx=None):
    return {"base": BASE, "head.bias": np.zeros(1), "head.weight": np.ones(3), "norm.running_var": np.ones(2)}


def rows_of(weights, site):
    """Of least squares. Each patient has three rows, far apart."""
    rng = np.random.default_rng(ROWS[site])
    x = rng.normal(size=(ROWS[site], 3))
    error = x @ (weights["head.weight"] - weights["base"][:3]) + weights["head.bias"]
    return np.column_stack([error, error[:, None] * x]), np.arange(ROWS[site]) % max(ROWS[site] // 3, 1)


def gradients(weights, ctx):
    rows, patients = rows_of(weights, ctx.site)
    for start in range(0, len(rows), 64):
        batch = slice(start, start + 64)
        yield {"head.bias": rows[batch, :1], "head.weight": rows[batch, 1:]}, patients[batch]


def by_hand():
    weights = first_model()
    patients = sum(ROWS.values()) / 3 + len(SITES) * known_noise(1)[0] / math.sqrt(2 * 0.05 * RHO)
    for _ in range(3):
        total = len(SITES) * known_noise(4) * 1.5 / math.sqrt(2 * 0.95 * RHO / 3)
        for site in SITES:
            rows, ids = rows_of(weights, site)
            for vector in (rows[ids == patient].sum(axis=0) for patient in set(ids)):
                total += vector * min(1, 1.5 / np.linalg.norm(vector))
        weights["head.bias"] -= 0.5 * total[:1] / patients
        weights["head.weight"] -= 0.5 * total[1:] / patients
    return weights


def train(function=gradients, model=first_model, arguments=ARGUMENTS, **options):
    return run_workflow(DpSgd(**arguments), model=model, functions={"gradients": function}, **options)


@pytest.mark.parametrize(
    ("secure", "faults"),
    [(False, []), (True, []), (True, [Restart("site-2", 0), Restart("site-1", 1), Restart("server", 2)])],
    ids=["plain", "secure", "secure with faults"],
)
def test_it_equals_a_plain_computation_and_spends_all_that_it_declares(noise, monkeypatch, secure, faults):
    entries = []
    add = SumJournal.add
    monkeypatch.setattr(SumJournal, "add", lambda journal, *new: (entries.extend(new), add(journal, *new)))
    found = train(secure=secure, faults=faults).model()

    for name, expected in by_hand().items():
        np.testing.assert_allclose(found[name], expected, atol=1e-5 if name.startswith("head") else 0, rtol=0)
    paid = [entry.rho for entry in entries if isinstance(entry, PaymentEntry)]
    assert len(paid) == len(SITES) * 4
    assert math.fsum(paid) / len(SITES) == pytest.approx(RHO, rel=1e-12)


def test_a_count_that_the_noise_drowns_does_not_make_the_steps_huge(monkeypatch):
    monkeypatch.setattr(private_input, "discrete_gaussian", lambda size, sigma: np.full(size, -sigma))
    arguments = {"epsilon": 4, "lr": 1}
    found = train(lambda weights, ctx: [], {"w": np.zeros(2)}, arguments).model()
    assert found["w"] == pytest.approx(3 / math.sqrt(2 * 0.95 * RHO) / math.sqrt(3 / (2 * 0.05 * RHO)))


def test_a_pattern_that_matches_nothing_is_named_before_any_data_is_read():
    with pytest.raises(ccwf.Error, match=r"trainable has 'norm\.\*', which matches none"):
        train(lambda weights, ctx: pytest.fail("read"), arguments=ARGUMENTS | {"trainable": ["norm.*"]})


@pytest.mark.parametrize("trainable", [None, ["*.weight"]])
def test_a_frozen_parameter_that_would_be_trained_is_named_before_anything_is_paid(trainable):
    nn = pytest.importorskip("torch").nn

    def make(ctx):
        return nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1))

    with pytest.raises(ccwf.Error, match=r"'0\.weight' is frozen, and dp_sgd would train it"):
        train(lambda weights, ctx: pytest.fail("read"), make, ARGUMENTS | {"trainable": trainable})


def test_gradients_of_other_tensors_fail_the_job_before_any_sum_is_made(monkeypatch):
    totals = []
    decode = private_input.PrivateInput.decode
    monkeypatch.setattr(private_input.PrivateInput, "decode", lambda *given: (totals.append(1), decode(*given))[1])
    with pytest.raises(ccwf.Error, match="private_sum"):
        train(arguments=ARGUMENTS | {"trainable": None})
    assert not totals


def test_the_tensors_that_are_not_replaced_become_one_frozen_part():
    async def two_steps():
        once = await ccwf.Model(first_model()).replace({"head.bias": [1]})
        return once, await once.replace({"head.bias": [2]})

    once, twice = map(source_of, run(two_steps()))
    assert isinstance(twice, SplitModel) and twice.frozen is once.frozen
    assert twice.changing.layout.nbytes == 8
    assert (once.view("head.bias"), twice.view("head.bias")) == (1, 2)


@pytest.mark.parametrize(
    ("values", "words"),
    [({"norm.running_var": np.ones(2)}, "not one of the model's parameters"), ({"head.weight": [1]}, "has shape")],
)
def test_only_a_parameter_can_be_replaced_and_only_in_its_shape(values, words):
    with pytest.raises(ccwf.Error, match=words):
        run(ccwf.Model(first_model()).replace(values))


def test_a_pytorch_module_learns_and_its_tied_weights_stay_tied():
    torch = pytest.importorskip("torch")

    def make(ctx=None):
        net = torch.nn.Sequential(torch.nn.Embedding(3, 4), torch.nn.Linear(4, 3, bias=False))
        net[0].weight.data = torch.eye(3, 4) / 10
        net[1].weight = net[0].weight
        return net

    tokens = torch.arange(600) % 3

    def of_module(weights, ctx):
        net = make()
        net.load_state_dict(ccwf.to_torch(weights))
        yield ccwf.per_example_gradients(net, torch.nn.functional.cross_entropy, tokens, tokens), torch.arange(600)

    found = train(of_module, make, {"epsilon": 8, "lr": 5, "num_rounds": 3}).model()
    assert found["0.weight"] is found["1.weight"]
    assert found["0.weight"].dtype == np.float32
    assert (np.diag(found["0.weight"]) > 0.5).all()
