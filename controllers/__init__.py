"""The built-in workflows. They use the public API alone, as a workflow in a job folder would."""

from .alone import Alone
from .cross_site_eval import CrossSiteEval
from .cyclic import Cyclic
from .fedavg import FedAvg
from .swarm import Swarm

__all__ = ["Alone", "CrossSiteEval", "Cyclic", "FedAvg", "Swarm"]
