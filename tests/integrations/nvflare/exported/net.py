import torch


class Net(torch.nn.Module):
    def __init__(self, hidden=4):
        super().__init__()
        self.hidden = hidden  # NVFlare's exporter reads arguments back from attributes
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(5, hidden), torch.nn.Tanh(), torch.nn.Linear(hidden, 1))

    def forward(self, x):
        return self.layers(x)
