"""What a `GatedJob` comes to when nothing goes wrong."""

import tempfile

from ccwf.controllers import Cyclic, Swarm
from tests.deployment.cluster import SITES
from tests.support import stateful
from tests.support.federation import run_job
from tests.support.same_model import tensor_digest


def undisturbed_hash(*workflows, size=100_000):
    kinds = {"swarm": Swarm, "cyclic": Cyclic}
    controllers = [kinds[flow["use"]](**{key: flow[key] for key in flow if key != "use"}) for flow in workflows]
    with tempfile.TemporaryDirectory() as gates:
        code = {"model": stateful.initial_model, "train": stateful.train, "evaluate": stateful.evaluate}
        outcome = run_job(*controllers, sites=SITES, params={"size": size, "seconds": 0, "gates": gates}, **code)
    return tensor_digest(outcome.model())
