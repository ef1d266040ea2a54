"""A small network in PyTorch, on a GPU if the site has one."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

import ccwf

Array = NDArray[Any]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def initial_model(ctx: ccwf.Context) -> nn.Module:
    torch.manual_seed(ctx.seed)
    features, hidden, classes = (ctx.params[name] for name in ("features", "hidden", "classes"))
    return nn.Sequential(nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, classes))


def train(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    model, (x, y) = restore(weights, ctx).train(), tensors(ctx, "train")
    optimizer = torch.optim.SGD(model.parameters(), lr=ctx.params["lr"])
    for _ in range(ctx.params["epochs"]):
        for batch in torch.split(torch.randperm(len(y)), ctx.params["batch_size"]):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x[batch]), y[batch])
            torch.autograd.backward(loss)
            optimizer.step()
    return ccwf.Result(weights=model.state_dict(), examples=len(y), metrics={"loss": loss.item()})


def evaluate(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    model, (x, y) = restore(weights, ctx).eval(), tensors(ctx, "test")
    with torch.no_grad():
        accuracy = (model(x).argmax(dim=1) == y).float().mean()
    return ccwf.Result(examples=len(y), metrics={"accuracy": accuracy.item()})


def restore(weights: ccwf.Weights, ctx: ccwf.Context) -> nn.Module:
    model = initial_model(ctx)  # which also seeds this task
    model.load_state_dict({name: torch.from_numpy(value) for name, value in weights.items()})
    return model.to(DEVICE)


def tensors(ctx: ccwf.Context, part: str) -> tuple[torch.Tensor, torch.Tensor]:
    x, y = site_data(ctx, part)
    return torch.as_tensor(x, dtype=torch.float32, device=DEVICE), torch.as_tensor(y, device=DEVICE)


def site_data(ctx: ccwf.Context, part: str) -> tuple[Array, Array]:
    """The features and labels of this site's "train" or "test" rows."""
    if part not in ctx.cache:  # the cache may be empty at any task
        rows = np.loadtxt(ctx.data / f"{part}.csv", delimiter=",", ndmin=2) if ctx.data else made_up(ctx, part)
        ctx.cache[part] = rows[:, :-1], rows[:, -1].astype(int)
    x, y = ctx.cache[part]
    return x, y


def made_up(ctx: ccwf.Context, part: str) -> Array:
    """Points around one centre for each class. Each site has the classes in proportions of its own."""
    features, classes = ctx.params["features"], ctx.params["classes"]
    centres = np.random.default_rng(ctx.job_seed).normal(size=(classes, features))
    rng = np.random.default_rng([ctx.job_seed, *ctx.site.encode()])
    y = rng.choice(classes, 250, p=rng.dirichlet(np.ones(classes)))
    rows = np.column_stack([centres[y] + rng.normal(scale=1.5, size=(len(y), features)), y])
    return rows[:200] if part == "train" else rows[200:]
