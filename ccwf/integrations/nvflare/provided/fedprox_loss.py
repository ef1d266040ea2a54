"""FedProx's term of the loss. This module imports PyTorch, and so is loaded only when a job asks for it."""

import torch

__all__ = ["PTFedProxLoss"]


class PTFedProxLoss(torch.nn.Module):
    """The term that holds a model near the one that was received: `mu / 2` times their squared distance."""

    def __init__(self, mu: float = 0.01) -> None:
        super().__init__()
        if not mu >= 0:
            raise ValueError(f"mu must be 0 or more, not {mu}")
        self.mu = mu

    def forward(self, input: torch.nn.Module, target: torch.nn.Module) -> torch.Tensor:
        pairs = zip(input.parameters(), target.parameters(), strict=False)
        return sum((self.mu / 2 * (own - received).square().sum() for own, received in pairs), torch.zeros(()))
