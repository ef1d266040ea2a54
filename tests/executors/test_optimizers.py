"""An optimizer that a job's functions keep outside `ctx.state` never starts afresh in silence."""

import pytest

import ccwf
from ccwf.controllers import Swarm
from tests.support.federation import run_job

torch = pytest.importorskip("torch")


def training(momentum=0.9, anew=False, restored=False):
    def train(weights, ctx):
        assert set(ctx.state) <= {"optimizer"}
        if anew or "parts" not in ctx.cache:
            weight = torch.zeros(3, requires_grad=True)
            ctx.cache["parts"] = weight, torch.optim.SGD([weight], lr=1, momentum=momentum)
        weight, optimizer = ctx.cache["parts"]
        if ctx.state:
            optimizer.load_state_dict(ctx.state["optimizer"])
        weight.data, weight.grad = torch.from_numpy(weights["w"]), -torch.ones(3)
        optimizer.step()
        if restored:
            ctx.state["optimizer"] = optimizer.state_dict()
        return ccwf.Result(weights={"w": weight}, examples=1)

    return train


async def restart(federation):
    await federation.committed(1)
    federation.crash("b")
    federation.start("b")


def run(train, story=None, **arguments):
    controller = Swarm(num_rounds=6, **arguments)
    return run_job(controller, train=train, evaluate=lambda weights, ctx: ccwf.Result(), story=story)


def test_a_strict_job_stops_and_names_the_site():
    error = run(training(), restart).error
    assert (error["site"], "an optimizer in a variable or in ctx.cache" in error["message"]) == ("b", True)


def test_a_tolerant_job_goes_on_with_a_warning():
    outcome = run(training(), restart, min_clients=2)
    assert outcome.error is None
    assert "b" in [warning["site"] for warning in outcome.warnings if "an optimizer" in warning["message"]]


def test_an_undisturbed_job_hears_nothing_of_it():
    outcome = run(training())
    assert (outcome.error, outcome.warnings) == (None, [])


@pytest.mark.parametrize("kind", [{"momentum": 0}, {"anew": True}, {"restored": True}], ids=str)
def test_one_that_carries_nothing_or_is_restored_recovers_to_the_same_model(kind):
    outcome = run(training(**kind), restart)
    assert (outcome.model()["w"].tolist(), outcome.warnings) == (run(training(**kind)).model()["w"].tolist(), [])
