"""`fedopt` computes what PyTorch's optimizers and schedules do."""

import asyncio
from typing import get_args

import numpy as np
import pytest

from ccwf.controllers import FedAvg, Swarm
from ccwf.controllers.fedopt import AnyOptimizer
from ccwf.controllers.schedules import AnySchedule
from ccwf.controllers.strategies import make_strategy
from tests.controllers.test_strategies import SITES, final, reference

OPTIMIZERS = [
    *({"use": optimizer.__name__} for optimizer in get_args(AnyOptimizer)),
    {"use": "SGD", "lr": 0.5, "momentum": 0.6, "dampening": 0.3, "weight_decay": 0.1},
    {"use": "SGD", "lr": 0.5, "momentum": 0.6, "nesterov": True},
    {"use": "Adam", "lr": 0.1, "betas": [0.5, 0.6], "eps": 0.01, "amsgrad": True, "weight_decay": 0.1},
    {"use": "Adam", "lr": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True},
    {"use": "Adamax", "lr": 0.1, "betas": [0.5, 0.6], "eps": 0.01, "weight_decay": 0.1},
    {"use": "Adagrad", "lr_decay": 0.2, "initial_accumulator_value": 0.5, "eps": 0.01, "weight_decay": 0.1},
    {"use": "RMSprop", "alpha": 0.7, "eps": 0.01, "momentum": 0.5, "centered": True, "weight_decay": 0.1},
]
SCHEDULES = [
    {"use": "ConstantLR"},
    {"use": "LinearLR"},
    {"use": "LinearLR", "start_factor": 0.9, "end_factor": 0.2, "total_iters": 3},
    {"use": "PolynomialLR"},
    {"use": "PolynomialLR", "total_iters": 7, "power": 2.5},
    {"use": "ExponentialLR", "gamma": 0.8},
    {"use": "StepLR", "step_size": 3},
    {"use": "MultiStepLR", "milestones": [5, 0, 2, 2], "gamma": 0.5},
    {"use": "CosineAnnealingLR", "T_max": 3, "eta_min": 0.2},
    {"use": "CosineAnnealingWarmRestarts", "T_0": 3},
    {"use": "CosineAnnealingWarmRestarts", "T_0": 2, "T_mult": 2, "eta_min": 0.1},
]


def build(module, setting, first):
    return getattr(module, setting["use"])(first, **{key: value for key, value in setting.items() if key != "use"})


@pytest.mark.parametrize(
    ("optimizer", "schedule"),
    [*((each, None) for each in OPTIMIZERS), *(({"use": "AdamW", "lr": 0.5}, each) for each in SCHEDULES)],
    ids=lambda setting: setting and setting["use"],
)
def test_twelve_steps_end_where_pytorchs_do(optimizer, schedule):
    torch = pytest.importorskip("torch")
    random = np.random.default_rng(0)
    ours = random.normal(size=20)
    theirs = torch.tensor(ours, requires_grad=True)
    stepper = build(torch.optim, optimizer, [theirs])
    scheduler = schedule and build(torch.optim.lr_scheduler, schedule, stepper)
    strategy = make_strategy({"use": "fedopt", "optimizer": optimizer, "schedule": schedule})
    state = {slot: np.zeros(20) for slot in strategy.slots}
    for step in range(12):
        change = random.normal(size=20)
        ours = strategy.apply(ours, ours + change, state, step)
        theirs.grad = torch.tensor(-change)
        stepper.step()
        if scheduler:
            scheduler.step()
    assert set(state) == set(strategy.slots)
    np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-9)


def test_every_schedule_is_held_against_pytorchs():
    assert {setting["use"] for setting in SCHEDULES} == {schedule.__name__ for schedule in get_args(AnySchedule)}


def test_by_default_it_is_the_average():
    assert np.allclose(final(FedAvg, strategy="fedopt"), reference("fedavg"), atol=1e-5)


def test_the_momentum_and_the_schedule_go_on_after_a_crash_of_every_machine():
    async def blackout(federation):
        await federation.committed(0)
        federation.crash(*SITES, "server")
        await asyncio.sleep(1)
        federation.start("server", *SITES)

    strategy = {"use": "fedopt", "optimizer": {"use": "Adam"}, "schedule": {"use": "ExponentialLR", "gamma": 0.5}}
    assert final(Swarm, blackout, strategy=strategy).tobytes() == final(Swarm, strategy=strategy).tobytes()


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        ({"optimizer": {"use": "LBFGS"}}, "no optimizer 'LBFGS'. It has SGD, Adam,"),
        ({"optimizer": "SGD"}, "optimizer must be a mapping"),
        ({"schedule": {"use": "ReduceLROnPlateau"}}, "no schedule 'ReduceLROnPlateau'. It has ConstantLR,"),
        ({"optimizer": {"use": "SGD", "maximize": True}}, "unknown field `maximize`"),
        ({"optimizer": {"use": "SGD", "nesterov": True}}, "nesterov needs a momentum"),
        ({"schedule": {"use": "StepLR"}}, "missing required field `step_size`"),
    ],
)
def test_what_it_cannot_compute_is_refused_by_name(arguments, fault):
    [(_, text)] = Swarm(strategy={"use": "fedopt"} | arguments).check()
    assert fault in text
