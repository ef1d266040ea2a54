"""An ordinary PyTorch training script, with a loop around it that receives and sends the model."""

import argparse

import torch
from net import network
from sklearn.datasets import load_digits
from torch import Tensor, nn

import ccwf.client as flare

TEST_FRACTION = 0.25
VALIDATION_FRACTION = 0.1


def site_data(index: int, count: int, seed: int) -> dict[str, tuple[Tensor, Tensor]]:
    """The training, validation and test parts of one site among `count`. A real job would read them from {data}."""
    digits = load_digits()
    x = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 8 - 1
    y = torch.tensor(digits.target)
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))  # the same at all sites
    ends = [round(TEST_FRACTION * len(y)), round((TEST_FRACTION + VALIDATION_FRACTION) * len(y))]
    parts = zip(("test", "validation", "train"), order.tensor_split(ends), strict=True)
    return {part: (x[rows[index::count]], y[rows[index::count]]) for part, rows in parts}


def train(net: nn.Module, x: Tensor, y: Tensor, options: argparse.Namespace) -> float:
    net.train()
    optimizer = torch.optim.SGD(net.parameters(), lr=options.lr, momentum=0.5)
    losses = []
    for _ in range(options.epochs):
        for batch in torch.split(torch.randperm(len(y)), options.batch_size):
            optimizer.zero_grad()
            loss = nn.CrossEntropyLoss()(net(x[batch]), y[batch])
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return sum(losses) / len(losses)


def accuracy(net: nn.Module, x: Tensor, y: Tensor) -> float:
    net.eval()
    with torch.no_grad():
        return float((net(x).argmax(dim=1) == y).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--split", choices=["validation", "test"], required=True)
    options = parser.parse_args()
    torch.set_num_threads(1)  # the network is too small for more, and simulated sites share the cores

    flare.init()
    job = flare.system_info()
    index = sorted(job["sites"]).index(job["site_name"])
    data = site_data(index, len(job["sites"]), job["job_seed"])
    training = data["train"]
    scoring = data[options.split]
    net = network()
    writer = flare.SummaryWriter()

    while (received := flare.receive()) is not None:
        net.load_state_dict(received.params)
        if flare.is_evaluate():
            metrics = {"accuracy": accuracy(net, *scoring)}
            flare.send(flare.FLModel(metrics=metrics, meta={"NUM_STEPS_CURRENT_ROUND": len(scoring[1])}))
        else:
            torch.manual_seed(hash((job["job_seed"], index, received.current_round or 0)))
            writer.add_scalar("loss", train(net, *training, options))
            flare.send(flare.FLModel(params=net.state_dict(), meta={"NUM_STEPS_CURRENT_ROUND": len(training[1])}))


if __name__ == "__main__":
    main()
