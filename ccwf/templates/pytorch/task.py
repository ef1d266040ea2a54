"""A small network in PyTorch, on a GPU if the site has one."""

from pathlib import Path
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
        rows = read_csv(ctx.data / f"{part}.csv", ctx) if ctx.data else made_up(ctx, part)
        ctx.cache[part] = (rows[:, :-1] - ctx.params["center"]) / ctx.params["scale"], rows[:, -1].astype(int)
    x, y = ctx.cache[part]
    return x, y


def read_csv(path: Path, ctx: ccwf.Context) -> Array:
    """The text of an error goes to the server, so these quote nothing from the file."""
    features, classes = ctx.params["features"], ctx.params["classes"]
    rows = np.genfromtxt(path, delimiter=",", ndmin=2, encoding="utf-8-sig")  # what is no number becomes NaN
    rows = rows[1:] if np.isnan(rows[:1]).all() else rows  # a header
    if rows.shape[1] != features + 1:
        raise ValueError(f"{path.name} has {rows.shape[1]} columns, but job.yaml says {features} features and a class")
    if bad := np.sum(~np.isfinite(rows).all(axis=1) | ~np.isin(rows[:, -1], range(classes))):
        raise ValueError(f"{path.name}: in {bad} rows, a value is no number or the class is not 0 to {classes - 1}")
    return rows


def made_up(ctx: ccwf.Context, part: str) -> Array:
    """Points around one centre for each class. Each site has the classes in proportions of its own."""
    if not ctx.params["make_up_data"]:
        raise ValueError("this site has no data: give --data to a simulation, or set data in its kit's settings.yaml")
    features, classes = ctx.params["features"], ctx.params["classes"]
    centres = np.random.default_rng(ctx.job_seed).normal(size=(classes, features))
    rng = np.random.default_rng([ctx.job_seed, *ctx.site.encode()])
    y = rng.choice(classes, 250, p=rng.dirichlet(np.ones(classes)))
    rows = np.column_stack([centres[y] + rng.normal(scale=1.5, size=(len(y), features)), y])
    return rows[:200] if part == "train" else rows[200:]
