import torch


class Net(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.shared = torch.nn.Parameter(torch.ones(width))
        self.private = torch.nn.Parameter(torch.ones(1))
