"""Each of PyTorch's optimizers and schedulers goes on from `ctx.state` as if it had never stopped."""

import inspect
import warnings
from collections import Counter, OrderedDict, defaultdict, deque

import pytest
import torch
from torch.optim import lr_scheduler, swa_utils

import ccwf
from ccwf.errors import outline
from ccwf.tensors.snapshot_file import read_snapshot
from ccwf.workflow.value_codec import freeze, thaw


def subclasses(module, base):
    found = inspect.getmembers(module, lambda kind: inspect.isclass(kind) and issubclass(kind, base))
    return [kind for name, kind in found if kind is not base and not name.startswith("_")]


def two_schedules(optimizer):
    return [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [1, 3])]


ARGUMENTS = {
    "ChainedScheduler": lambda optimizer: (two_schedules(optimizer),),
    "SequentialLR": lambda optimizer: (optimizer, two_schedules(optimizer), [2]),
    "CosineAnnealingLR": lambda optimizer: (optimizer, 5),
    "CosineAnnealingWarmRestarts": lambda optimizer: (optimizer, 2),
    "CyclicLR": lambda optimizer: (optimizer, 0.01, 0.1, 2),
    "ExponentialLR": lambda optimizer: (optimizer, 0.9),
    "LambdaLR": lambda optimizer: (optimizer, lambda step: 1 / (step + 1)),
    "MultiplicativeLR": lambda optimizer: (optimizer, lambda step: 0.9),
    "MultiStepLR": lambda optimizer: (optimizer, [2, 4, 4]),
    "OneCycleLR": lambda optimizer: (optimizer, 0.1, 10),
    "ReduceLROnPlateau": lambda optimizer: (optimizer, "max", 0.5, 1),
    "StepLR": lambda optimizer: (optimizer, 2),
    "SWALR": lambda optimizer: (optimizer, 0.001),
}


def kept(value, directory):
    freeze(value, "ctx.state").write(directory / "state")
    return thaw(read_snapshot(directory / "state"))


def trained(make, keep=None):
    """Six steps. With `keep`, all is made anew before each, and loads what that gives for the last ones' states."""
    weight = torch.nn.Parameter(torch.linspace(1, 2, 4).reshape(2, 2))
    parts = make(weight)

    def closure():
        loss = (weight**4).sum() + weight[0, 0] * weight[1, 1]
        [gradient] = torch.autograd.grad(loss, weight)
        weight.grad = gradient.to_sparse() if isinstance(parts[0], torch.optim.SparseAdam) else gradient
        return loss.detach()

    for _ in range(6):
        if keep:
            states = keep([part.state_dict() for part in parts])
            parts = make(weight)
            for part, state in zip(parts, states, strict=False):
                part.load_state_dict(state)
        loss = parts[0].step(closure)
        for scheduler in parts[1:]:
            scheduler.step(*[float(loss)] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
    return weight.tolist()


def check_that_it_goes_on(kind, make, directory):
    """It also checks that the training would differ if the state of `kind` were lost."""
    undisturbed = trained(make)
    assert trained(make, lambda states: kept({"parts": states}, directory)["parts"]) == undisturbed
    if kind not in (lr_scheduler.ExponentialLR, lr_scheduler.MultiplicativeLR):  # these go by the optimizer's rate
        assert trained(make, lambda states: states[:-1]) != undisturbed


@pytest.mark.parametrize("kind", subclasses(torch.optim, torch.optim.Optimizer))
def test_an_optimizer_goes_on_identically(kind, tmp_path):
    def make(weight):
        return [kind([weight], lr=0.01, **{"momentum": 0.9} if kind is torch.optim.SGD else {})]

    check_that_it_goes_on(kind, make, tmp_path)


@pytest.mark.parametrize("kind", [*subclasses(lr_scheduler, lr_scheduler.LRScheduler), swa_utils.SWALR])
def test_a_scheduler_goes_on_identically(kind, tmp_path):
    if kind is swa_utils.SWALR and "state_dict" not in vars(kind):
        pytest.skip("in this PyTorch its state holds a function, which is refused by name")

    def make(weight):
        optimizer = torch.optim.SGD([weight], lr=0.01, momentum=0.5)
        return [optimizer, kind(*ARGUMENTS.get(kind.__name__, lambda optimizer: (optimizer,))(optimizer))]

    with warnings.catch_warnings(action="ignore"):  # a new scheduler cannot know that its optimizer has stepped
        check_that_it_goes_on(kind, make, tmp_path)


@pytest.mark.parametrize(
    "value",
    [
        Counter({2: 1, 4: 2}),
        OrderedDict(b=1, a=2),
        defaultdict(list, {1: [float("-inf"), None]}),
        {(1, "a")},
        frozenset({3}),
        range(1, 9, 2),
        deque([1.5], 3),
        2j,
        [torch.bfloat16, torch.device("cpu"), torch.Size([2, 3]), torch.tensor(1.0)],
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_with_its_type(value, tmp_path):
    assert repr(kept({"key": value}, tmp_path)["key"]) == repr(value)


@pytest.mark.parametrize(
    ("value", "fault"),
    [
        (defaultdict(lambda: 1), "is a defaultdict with a factory"),
        (len, "is a builtin_function"),
        (torch.ones(1).to_sparse(), "is sparse"),
    ],
)
def test_any_other_is_refused_by_its_key_which_stays_at_the_site(value, fault):
    with pytest.raises(ccwf.Error, match=rf"ctx.state\['secret'\]\[0\] {fault}") as raised:
        freeze({"secret": [value]}, "ctx.state")
    assert outline(raised.value).startswith(f"a value in ctx.state {fault}")
