"""A small convolutional network. BatchNorm's running statistics are averaged along with the weights."""

import torch
from torch import nn

import ccwf


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def initial_model(ctx: ccwf.Context) -> nn.Module:
    torch.manual_seed(ctx.seed)
    return network()
