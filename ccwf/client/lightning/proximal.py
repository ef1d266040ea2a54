"""FedProx, for a job that asks for it in the `meta` of its models."""

from typing import Any

import torch

from ...errors import Error

MU = "fedprox_mu"


class ProximalTerm:
    """The pull of one round's training towards the model that it began with: `mu / 2` times their squared distance.

    A callback cannot add to the loss, so this adds the term's gradient, right before each step.
    """

    def __init__(self, mu: float, trainer: Any, module: torch.nn.Module) -> None:
        for optimizer in trainer.optimizers:
            # The one reads the loss, and the other gets its gradients while they are still scaled.
            if isinstance(optimizer, torch.optim.LBFGS) or (trainer.scaler and optimizer.defaults.get("fused")):
                raise Error(
                    f"{MU} does not work with LBFGS, nor with a fused optimizer in 16-mixed precision. "
                    "Remove it, and add the proximal term to the loss in training_step"
                )
        self._mu = mu
        self._start = {parameter: parameter.detach().clone() for parameter in module.parameters()}

    def add_gradient(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.requires_grad and parameter in self._start:
                    pull = self._mu * (parameter.detach() - self._start[parameter])
                    parameter.grad = pull if parameter.grad is None else parameter.grad.add_(pull)
