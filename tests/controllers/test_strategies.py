"""Each strategy against its paper's rule, written out over whole vectors, in `swarm` and in `fedavg`."""

import asyncio

import numpy as np
import pytest

import ccwf
from ccwf.controllers import FedAvg, Swarm
from ccwf.tensors import average
from tests.support.federation import run_job

SITES, ROUNDS, SIZE = "abcde", 3, 20_000
EXAMPLES = np.arange(1.0, 6)


def change(site, round):
    return np.random.default_rng([site, round]).normal(0.1, site + 1, SIZE)


def model(ctx):
    return {"wide": np.ones(SIZE - 7), "count": np.array(0), "narrow": np.ones(7, np.float32)}


def train(weights, ctx):
    site = ctx.sites.index(ctx.site)
    x = np.concatenate([weights["wide"], weights["narrow"]]) * 0.9 + change(site, ctx.round)
    return ccwf.Result(weights={"wide": x[:-7], "narrow": x[-7:], "count": weights["count"] + 2}, examples=site + 1)


def reference(name, clip=None, factors=1):
    x, m, v = np.ones(SIZE), 0, 0.01**2
    for round in range(ROUNDS):
        deltas = np.array([change(site, round) - 0.1 * x for site in range(5)])
        if clip:
            deltas *= np.minimum(1, clip / np.linalg.norm(deltas, axis=1, keepdims=True))
        delta = np.average(deltas, axis=0, weights=EXAMPLES * factors)
        if name == "fedavgm":
            m = 0.8 * m + delta
            x = x + 0.5 * m
        elif name in ("fedadam", "fedyogi"):
            m = 0.9 * m + 0.1 * delta
            v = 0.99 * v + 0.01 * delta**2 if name == "fedadam" else v - 0.01 * delta**2 * np.sign(v - delta**2)
            x = x + 0.3 * m / (np.sqrt(v) + 0.01)
        elif name == "median":
            x = x + np.median(deltas, axis=0)
        else:
            x = x + (np.sort(deltas, axis=0)[1:4].mean(axis=0) if name == "trimmed_mean" else delta)
    return x


ARGUMENTS = {
    "fedavg": {},
    "fedavgm": {"lr": 0.5, "momentum": 0.8},
    "fedadam": {"lr": 0.3, "tau": 0.01},
    "fedyogi": {"lr": 0.3, "tau": 0.01},
    "median": {},
    "trimmed_mean": {"beta": 0.2},
}
both = pytest.mark.parametrize("workflow", [Swarm, FedAvg])


def final(workflow, story=None, **arguments):
    found = run_job(
        workflow(num_rounds=ROUNDS, **arguments), sites=SITES, model=model, train=train, story=story
    ).model()
    assert (found["count"], found["narrow"].dtype) == (2 * ROUNDS, np.float32)
    return np.concatenate([found["wide"], found["narrow"]])


@both
@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_strategy_follows_its_papers_rule(workflow, name, monkeypatch):
    monkeypatch.setattr(average, "BUDGET", 2**20)  # so that a robust rule sees the model in several ranges
    assert np.allclose(final(workflow, strategy={"use": name} | ARGUMENTS[name]), reference(name), atol=1e-5)


@both
@pytest.mark.parametrize(("name", "clip"), [("fedavg", 300), ("fedavg", 1e9), ("fedavgm", 300), ("median", 300)])
def test_clip_norm_scales_down_the_updates_that_are_too_long(workflow, name, clip):
    found = final(workflow, strategy={"use": name} | ARGUMENTS[name], clip_norm=clip)
    assert np.allclose(found, reference(name, clip), atol=1e-5)


@both
def test_site_weights_multiply_the_examples(workflow):
    found = final(workflow, site_weights={"a": 2.5, "e": 0})
    assert np.allclose(found, reference("fedavg", factors=np.array([2.5, 1, 1, 1, 0])), atol=1e-5)


@both
def test_a_strategys_state_survives_a_crash_of_every_machine(workflow):
    async def blackout(federation):
        await federation.committed(0)
        federation.crash(*SITES, "server")
        await asyncio.sleep(1)
        federation.start("server", *SITES)

    assert final(workflow, blackout, strategy="fedyogi").tobytes() == final(workflow, strategy="fedyogi").tobytes()


class Halfway(ccwf.Strategy):
    share: float = 0.5

    def apply(self, current, reduced, state, step):
        return current + self.share * (reduced - current)


def test_a_strategy_of_ones_own_is_named_as_module_and_class():
    outcome = run_job(Swarm(strategy={"use": f"{__name__}:Halfway", "share": 0.25}))
    assert outcome.model()["w"][0] == pytest.approx(0.25 * 14 / 6)


@pytest.mark.parametrize(
    ("strategy", "fault"),
    [
        ("medain", "no strategy 'medain'"),
        ({"use": "fedadam", "beta": 1}, "Did you mean 'beta2'"),
        ({"lr": 1}, "`use`"),
        ("absent.rules:Mine", "module 'absent.rules' is not in the job's folder"),
        (":Mine", "no strategy ':Mine'"),
        (".rules:Mine", "no strategy '.rules:Mine'"),
    ],
)
def test_a_wrong_strategy_is_a_fault_of_the_job(strategy, fault):
    [(argument, text)] = Swarm(strategy=strategy).check()
    assert (argument, fault in text) == ("strategy", True)
