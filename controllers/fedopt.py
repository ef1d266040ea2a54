"""The strategy `fedopt`, and its optimizers, which have the names, arguments and rules of `torch.optim`.

They are written out in NumPy because a strategy sees a range of the model at a time, and its state is part of each
checkpoint. The tests hold them against PyTorch's own.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, get_args

from msgspec import Meta, Struct

import ccwf

from .schedules import AnySchedule, NotNegative, Share

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Floats = NDArray[np.float64]

Beta = Annotated[float, Meta(ge=0, lt=1)]
Epsilon = Annotated[float, Meta(gt=0)]


class ServerOptimizer(Struct, tag_field="use", tag=True, forbid_unknown_fields=True, frozen=True):
    """A rule that turns a gradient into a step. A job names the subclass under `use`."""

    lr: NotNegative = 0.001
    weight_decay: NotNegative = 0.0

    def slots(self) -> tuple[str, ...]:
        """The names of the arrays in `direction`'s `state`."""
        raise NotImplementedError

    def direction(self, gradient: Floats, state: dict[str, Floats], step: int) -> Floats:
        """What a learning rate of 1 would subtract from the weights, after `step` earlier steps."""
        raise NotImplementedError

    def descent(self, weights: Floats, gradient: Floats, state: dict[str, Floats], step: int) -> Floats:
        """As `direction`, with the weight decay."""
        return self.direction(gradient + self.weight_decay * weights, state, step)


class SGD(ServerOptimizer, frozen=True):
    """Gradient descent, with momentum if that is above 0."""

    momentum: NotNegative = 0.0
    dampening: Share = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        if self.nesterov and (not self.momentum or self.dampening):
            raise ValueError("nesterov needs a momentum, and no dampening")

    def slots(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def direction(self, gradient: Floats, state: dict[str, Floats], step: int) -> Floats:
        if not self.momentum:
            return gradient
        share = 1 - self.dampening if step else 1  # the first gradient counts in full
        state["velocity"] = self.momentum * state["velocity"] + share * gradient
        return gradient + self.momentum * state["velocity"] if self.nesterov else state["velocity"]


class Adam(ServerOptimizer, frozen=True):
    """Adam, with bias correction."""

    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: Epsilon = 1e-8
    amsgrad: bool = False
    decoupled_weight_decay: bool = False

    def slots(self) -> tuple[str, ...]:
        return ("m", "v", "largest_v") if self.amsgrad else ("m", "v")

    def descent(self, weights: Floats, gradient: Floats, state: dict[str, Floats], step: int) -> Floats:
        if self.decoupled_weight_decay:
            return self.direction(gradient, state, step) + self.weight_decay * weights
        return super().descent(weights, gradient, state, step)

    def direction(self, gradient: Floats, state: dict[str, Floats], step: int) -> Floats:
        beta1, beta2 = self.betas
        state["m"] = _blend(state["m"], gradient, beta1)
        state["v"] = v = _blend(state["v"], gradient**2, beta2)
        if self.amsgrad:
            state["largest_v"] = v = v.clip(min=state["largest_v"])
        return state["m"] / (1 - beta1 ** (step + 1)) / ((v / (1 - beta2 ** (step + 1))) ** 0.5 + self.eps)


class AdamW(Adam, frozen=True):
    """Adam whose weight decay does not pass through the moments."""

    weight_decay: NotNegative = 0.01
    decoupled_weight_decay: bool = True


class Adamax(ServerOptimizer, frozen=True):
    """Adam with the largest recent gradient in place of the second moment."""

    lr: NotNegative = 0.002
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: Epsilon = 1e-8

    def slots(self) -> tuple[str, ...]:
        return ("m", "largest")

    def direction(self, gradient: Floats, state: dict[str, Floats], step: int) -> Floats:
        beta1, beta2 = self.betas
        state["m"] = _blend(state["m"], gradient, beta1)
        state["largest"] = (beta2 * state["largest"]).clip(min=abs(gradient) + self.eps)
        return state["m"] / (1 - beta1 ** (step + 1)) / state["largest"]


class Adagrad(ServerOptimizer, frozen=True):
    """Gradient descent that is scaled by the sum of all squared gradients so far."""

    lr: NotNegative = 0.01
    lr_decay: NotNegative = 0.0
    initial_accumulator_value: NotNegative = 0.0
    eps: Epsilon = 1e-10

    def slots(self) -> tuple[str, ...]:
        return ("squares",)

    def direction(self, gradient: Floats, state: dict[str, Floats], step: int) -> Floats:
        state["squares"] = state["squares"] + gradient**2
        scale = (state["squares"] + self.initial_accumulator_value) ** 0.5 + self.eps
        return gradient / scale / (1 + step * self.lr_decay)


class RMSprop(ServerOptimizer, frozen=True):
    """Gradient descent that is scaled by a moving average of the squared gradients."""

    lr: NotNegative = 0.01
    alpha: Share = 0.99
    eps: Epsilon = 1e-8
    momentum: NotNegative = 0.0
    centered: bool = False

    def slots(self) -> tuple[str, ...]:
        return ("v", *(["m"] if self.centered else []), *(["velocity"] if self.momentum else []))

    def direction(self, gradient: Floats, state: dict[str, Floats], step: int) -> Floats:
        state["v"] = variance = _blend(state["v"], gradient**2, self.alpha)
        if self.centered:
            state["m"] = _blend(state["m"], gradient, self.alpha)
            variance = (variance - state["m"] ** 2).clip(min=0)  # rounding may take it below 0
        scaled = gradient / (variance**0.5 + self.eps)
        if not self.momentum:
            return scaled
        state["velocity"] = self.momentum * state["velocity"] + scaled
        return state["velocity"]


def _blend(average: Floats, new: Floats, keep: float) -> Floats:
    return keep * average + (1 - keep) * new


AnyOptimizer = SGD | Adam | AdamW | Adamax | Adagrad | RMSprop


class FedOpt(ccwf.Strategy):
    """An optimizer at the aggregator, whose gradient is the round's model minus the mean (Reddi et al., 2021)."""

    optimizer: AnyOptimizer = SGD(lr=1.0)
    schedule: AnySchedule | None = None

    def __init__(self, **given: Any) -> None:
        for argument, choices in (("optimizer", AnyOptimizer), ("schedule", AnySchedule)):
            names = [choice.__name__ for choice in get_args(choices)]
            if isinstance(setting := given.get(argument), dict) and (use := setting.get("use")) not in names:
                raise ccwf.ConfigError(f"fedopt has no {argument} {use!r:.100}. It has {', '.join(names)}.")
        super().__init__(**given)

    @property
    def slots(self) -> tuple[str, ...]:
        return self.optimizer.slots()

    def apply(self, current: Floats, reduced: Floats, state: dict[str, Floats], step: int) -> Floats:
        rate = self.schedule.rate(self.optimizer.lr, step) if self.schedule else self.optimizer.lr
        return current - rate * self.optimizer.descent(current, current - reduced, state, step)
