"""The schedules of `fedopt`'s learning rate, with the names, arguments and rules of `torch.optim.lr_scheduler`.

Each gives the rate as a function of the number of steps so far, so a schedule needs no state of its own.
"""

import math
from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0)]
Period = Annotated[int, Meta(ge=1)]
NotNegative = Annotated[float, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]


class RateSchedule(Struct, tag_field="use", tag=True, forbid_unknown_fields=True, frozen=True):
    """A rule by which the learning rate changes from round to round. A job names the subclass under `use`."""

    def rate(self, first: float, step: int) -> float:
        """The rate after `step` steps, where the optimizer's own is `first`."""
        raise NotImplementedError


class ConstantLR(RateSchedule, frozen=True):
    """A rate that is multiplied by `factor` for the first `total_iters` steps."""

    factor: Share = 1 / 3
    total_iters: Count = 5

    def rate(self, first: float, step: int) -> float:
        return first * self.factor if step < self.total_iters else first


class LinearLR(RateSchedule, frozen=True):
    """A rate whose factor goes from `start_factor` to `end_factor` in a straight line, and stays there."""

    start_factor: Annotated[float, Meta(gt=0, le=1)] = 1 / 3
    end_factor: Share = 1.0
    total_iters: Period = 5

    def rate(self, first: float, step: int) -> float:
        progress = min(step / self.total_iters, 1)
        return first * (self.start_factor + (self.end_factor - self.start_factor) * progress)


class PolynomialLR(RateSchedule, frozen=True):
    """A rate that falls to 0 in `total_iters` steps."""

    total_iters: Period = 5
    power: Annotated[float, Meta(gt=0)] = 1.0

    def rate(self, first: float, step: int) -> float:
        return first * math.pow(max(1 - step / self.total_iters, 0), self.power)


class ExponentialLR(RateSchedule, frozen=True):
    """A rate that is multiplied by `gamma` at every step."""

    gamma: NotNegative

    def rate(self, first: float, step: int) -> float:
        return first * self.gamma**step


class StepLR(RateSchedule, frozen=True):
    """A rate that is multiplied by `gamma` every `step_size` steps."""

    step_size: Period
    gamma: NotNegative = 0.1

    def rate(self, first: float, step: int) -> float:
        return first * self.gamma ** (step // self.step_size)


class MultiStepLR(RateSchedule, frozen=True):
    """A rate that is multiplied by `gamma` at each of the `milestones`."""

    milestones: list[Count]
    gamma: NotNegative = 0.1

    def rate(self, first: float, step: int) -> float:
        return first * self.gamma ** sum(milestone <= step for milestone in self.milestones)


class CosineAnnealingLR(RateSchedule, frozen=True):
    """A rate that follows a cosine down to `eta_min` in `T_max` steps, and then up again."""

    T_max: Period
    eta_min: NotNegative = 0.0

    def rate(self, first: float, step: int) -> float:
        return _cosine(first, self.eta_min, step / self.T_max)


class CosineAnnealingWarmRestarts(RateSchedule, frozen=True):
    """A cosine that starts again after `T_0` steps, with each period `T_mult` times as long as the one before."""

    T_0: Period
    T_mult: Period = 1
    eta_min: NotNegative = 0.0

    def rate(self, first: float, step: int) -> float:
        period = self.T_0
        while self.T_mult > 1 and step >= period:
            step -= period
            period *= self.T_mult
        return _cosine(first, self.eta_min, step % period / period)


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


AnySchedule = (
    ConstantLR
    | LinearLR
    | PolynomialLR
    | ExponentialLR
    | StepLR
    | MultiStepLR
    | CosineAnnealingLR
    | CosineAnnealingWarmRestarts
)
