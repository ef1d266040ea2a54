import sys
from pathlib import Path

import nvflare.client as flare
import torch

assert sys.argv[1:] == [str(Path(__file__).parent), "model_{epoch}.pt"]
flare.init()
while flare.is_running():
    params = flare.receive().params
    assert flare.is_train() and list(params) == ["shared"]
    flare.send(flare.FLModel(params={"shared": params["shared"].clone() * 3, "private": torch.zeros(1)}))
