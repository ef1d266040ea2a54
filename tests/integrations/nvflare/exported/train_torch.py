"""Regression on data that differs from site to site. Site K takes 2K steps."""

import argparse

import nvflare.client as flare
import torch
from net import Net

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, required=True)
lr = parser.parse_args().lr

flare.init()
number = int(flare.get_site_name().rpartition("-")[2])
x = torch.randn(32, 5, generator=torch.Generator().manual_seed(number))
y = x.sum(1, keepdim=True) * number
net = Net(hidden=8)

while flare.is_running():
    model = flare.receive()
    if model is None:
        break
    if flare.is_submit_model():
        flare.send(flare.FLModel(params=net.state_dict()))
        continue
    given = Net(hidden=8)
    given.load_state_dict(model.params)
    loss = torch.nn.functional.mse_loss(given(x), y).item()
    metrics = {"loss": loss, "accuracy": 1 / (1 + loss)}
    if flare.is_evaluate():
        flare.send(flare.FLModel(metrics=metrics))
        continue
    net = given
    optimizer = torch.optim.SGD(net.parameters(), lr=lr)
    for _ in range(2 * number):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(net(x), y).backward()
        optimizer.step()
    flare.send(flare.FLModel(params=net.state_dict(), metrics=metrics, meta={"NUM_STEPS_CURRENT_ROUND": 2 * number}))
