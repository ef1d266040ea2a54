"""Regression with FedProx, and with momentum that goes on from round to round. Site K takes 2K steps."""

import copy
from pathlib import Path

import torch
from net import Net
from nvflare.apis.fl_constant import FLMetaKey, ReturnCode
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.abstract.model_learner import ModelLearner
from nvflare.app_common.app_constant import ModelName, ValidateType
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.app_opt.pt.fedproxloss import PTFedProxLoss


class Regression(ModelLearner):
    def __init__(self, lr, mu):
        super().__init__()
        self.lr = lr
        self.proximal = PTFedProxLoss(mu)

    def initialize(self):
        self.number = int(self.site_name.rpartition("-")[2])
        self.x = torch.randn(32, 5, generator=torch.Generator().manual_seed(self.number))
        self.y = self.x.sum(1, keepdim=True) * self.number
        self.net = Net(hidden=8)
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=self.lr, momentum=0.9)
        self.file = Path(self.app_root, "local_model.pt")

    def validate(self, model):
        self.net.load_state_dict({name: torch.as_tensor(values) for name, values in model.params.items()})
        why = FLModelUtils.get_meta_prop(model, FLMetaKey.VALIDATE_TYPE, ValidateType.MODEL_VALIDATE)
        self.info(f"scoring for {why}")
        return FLModel(metrics={"val_accuracy": 1 / (1 + self.loss().item())})

    def train(self, model):
        """`validate` has loaded the model."""
        received = copy.deepcopy(self.net).requires_grad_(False)
        self.optimizer.param_groups[0]["lr"] = self.lr * (1 - self.current_round / (2 * self.total_rounds))
        for _ in range(2 * self.number):
            self.optimizer.zero_grad()
            (self.loss() + self.proximal(self.net, received)).backward()
            self.optimizer.step()
        torch.save(self.net.state_dict(), self.file)
        difference = {name: values.numpy() - model.params[name] for name, values in self.net.state_dict().items()}
        update = FLModel(params_type=ParamsType.DIFF, params=difference)
        FLModelUtils.set_meta_prop(update, FLMetaKey.NUM_STEPS_CURRENT_ROUND, 2 * self.number)
        return update

    def get_model(self, model_name):
        if model_name != ModelName.BEST_MODEL:
            return ReturnCode.MODEL_UNRECOGNIZED
        return FLModel(params={name: values.numpy() for name, values in torch.load(self.file).items()})

    def loss(self):
        return torch.nn.functional.mse_loss(self.net(self.x), self.y)
