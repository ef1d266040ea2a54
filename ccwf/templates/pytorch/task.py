"""A small network in PyTorch, on a GPU if the site has one."""

import torch
from rows import Array, initial_moments, scaled, scoring_rows, training_rows
from torch import nn

import ccwf

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def network(ctx: ccwf.Context) -> nn.Module:
    torch.manual_seed(ctx.seed)
    features = len(ctx.params["features"])
    hidden = ctx.params["hidden"]
    return nn.Sequential(nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, len(ctx.params["classes"])))


def initial_model(ctx: ccwf.Context) -> ccwf.Weights:
    return {**network(ctx).state_dict(), "moments": initial_moments(ctx)}


def train(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    features, classes, moments = training_rows(weights, ctx)
    if len(classes) == 0:
        return ccwf.Result(examples=0)
    x, y = tensors(features, classes)
    model = restore(weights, ctx).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=ctx.params["lr"])
    for _ in range(ctx.params["epochs"]):
        for batch in torch.split(torch.randperm(len(y)), ctx.params["batch_size"]):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x[batch]), y[batch])
            torch.autograd.backward(loss)
            optimizer.step()
    trained = {**model.state_dict(), "moments": moments}
    return ccwf.Result(weights=trained, examples=len(y), metrics={"loss": loss.item()})


def evaluate(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    features, classes = scoring_rows(ctx)
    if len(classes) == 0:
        return ccwf.Result(examples=0)
    x, y = tensors(scaled(features, weights), classes)
    with torch.no_grad():
        accuracy = (restore(weights, ctx).eval()(x).argmax(dim=1) == y).float().mean()
    return ccwf.Result(examples=len(y), metrics={"accuracy": accuracy.item()})


def restore(weights: ccwf.Weights, ctx: ccwf.Context) -> nn.Module:
    model = network(ctx)  # which also seeds this task
    model.load_state_dict({name: torch.from_numpy(value) for name, value in weights.items() if name != "moments"})
    return model.to(DEVICE)


def tensors(features: Array, classes: Array) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.tensor(features, dtype=torch.float32, device=DEVICE), torch.tensor(classes, device=DEVICE)
