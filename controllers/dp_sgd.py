"""The workflow `dp_sgd`: gradient descent with differential privacy for each patient.

In each round every site sums its patients' clipped gradients and adds noise. All sites get the total, and take the
same step. So no model travels between them, except into the second copy of a checkpoint.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from msgspec import Meta

import ccwf

COUNT_SHARE = 0.05  # of the cost, for the number of patients. That only scales the steps, so it can be rough


class DpSgdClient(ccwf.ClientSideController):
    """Takes each round's step. The starting site commits it."""

    settings: DpSgd

    async def run(self) -> None:
        settings = self.settings
        rho = settings.privacy_cost().rho
        model = await self.starting_model(shared=True)
        shapes = settings.trained_shapes(await model.parameters())
        patients = self.checkpoint.state["patients"] if self.checkpoint else None

        rho_of_round = rho * (1 - COUNT_SHARE) / settings.num_rounds
        for round in self.rounds:
            total = await self.private_sum(
                ("gradients", round), "gradients", model, shapes=shapes, clip=settings.clip, rho=rho_of_round
            )
            if patients is None:  # only now, so that gradients which do not fit fail the job before a sum has left
                patients = await self._count_patients(model, rho * COUNT_SHARE)
            weights = await model.parameters()
            model = await model.replace({name: weights[name] - settings.lr * total[name] / patients for name in shapes})
            if self.site == (self.starting_site or self.sites[0]):
                await self.commit(round, model, state={"patients": patients})

    async def _count_patients(self, model: ccwf.Model, rho: float) -> float:
        """The noisy number of patients, but no less than its noise: a count that fell near 0 would make steps huge."""
        total = await self.private_sum("patients", "gradients", model, shapes=None, clip=1, rho=rho)
        return max(float(total["patients"]), math.sqrt(len(self.sites) / (2 * rho)), 1)


class DpSgd(ccwf.ServerSideController):
    """Trains the job's model on noisy sums of its `gradients`, at a cost of (`epsilon`, `delta`) for all rounds."""

    client = DpSgdClient

    epsilon: float
    delta: float = 1e-5
    unit: Literal["patient", "row"] = "patient"
    """What the ids that `gradients` yields stand for."""
    clip: Annotated[float, Meta(ge=1e-9, le=1e9)] = 1.0
    """The greatest length that one patient's gradient may have, over all trained tensors together."""
    lr: Annotated[float, Meta(gt=0, le=1e9)]
    trainable: list[str] | None = None
    """Names or patterns of the tensors to train, by default all parameters. The data must not decide that."""

    def privacy_cost(self) -> ccwf.PrivacyCost:
        return ccwf.PrivacyCost(self.epsilon, self.delta, self.unit)

    def needs(self) -> set[str]:
        return {"model", "call:gradients"}

    def check(self) -> Iterable[tuple[str, str]]:
        if self.trainable == []:
            yield "trainable", "trainable is empty. Leave it out to train all parameters."

    def _check_frozen(self, parameters: list[str]) -> None:
        # `gradients` would lack them, and only the site's log would say so.
        for name in parameters:
            if any(_matches(name, pattern) for pattern in self.trainable or ["*"]):
                raise ccwf.Error(
                    f"the model's parameter {name!r} is frozen, and dp_sgd would train it. "
                    'Let `trainable` name only the others, as in trainable: ["head.*"]'
                )

    def trained_shapes(self, parameters: ccwf.Weights) -> dict[str, tuple[int, ...]]:
        """The shape of each of `parameters` that `trainable` names."""
        if not parameters:
            raise ccwf.Error("the model has no parameter to train. Its tensors must be floats, such as float32")
        trained: set[str] = set()
        for pattern in self.trainable or ["*"]:
            if not (names := [name for name in parameters if _matches(name, pattern)]):
                raise ccwf.Error(
                    f"trainable has {pattern!r}, which matches none of the model's parameters, such as "
                    f"{list(parameters)[-1]!r}. Buffers are no parameters, and tied ones go by their first name"
                )
            trained.update(names)
        return {name: values.shape for name, values in parameters.items() if name in trained}


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)
