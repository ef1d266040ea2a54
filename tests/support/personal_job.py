"""The folder of a job with `weights.local`, whose code is `personal`."""

import shutil

from tests.end_to_end.harness import write_job
from tests.support import personal

TRAINING = {"use": "swarm", "num_rounds": personal.ROUNDS, "key_metric": "goal"}


def personal_job(parent, workflows=(TRAINING,), params=None, **keys):
    usual = {"model": "personal:initial_model", "executor": {"module": "personal"}}
    usual["weights"] = {"local": personal.LOCAL}
    folder = write_job(parent, workflows=workflows, params={"size": 5000} | (params or {}), **usual | keys)
    shutil.copy(personal.__file__, folder)
    return folder
