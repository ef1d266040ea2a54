"""The soak's jobs, as their admin sees them."""

import shutil
import tempfile
import time
from collections import Counter
from typing import NamedTuple

import yaml

from tests.end_to_end.harness import COMPLETED
from tests.support import stateful
from tests.support.same_model import model_digests

FIRST_ROUNDS = 36  # with which a job is submitted
ROUNDS = 48  # with which it is resumed, and ends
SIZE = 250_000  # float32
STEP = 0.25  # seconds of training in a round
INTERVAL = 10  # max_status_report_interval
PROGRESS_TIMEOUT = 30
PATIENCE = 4 * PROGRESS_TIMEOUT  # seconds after which a job that stands still is said to need an operator


class Variant(NamedTuple):
    kind: str
    """strict, tolerant or secure."""
    workflow: str
    route: str


VARIANTS = (
    Variant("strict", "swarm", "direct"),
    Variant("tolerant", "swarm", "relay"),
    Variant("secure", "swarm", "both"),
    Variant("tolerant", "cyclic", "direct"),
    Variant("strict", "cyclic", "relay"),
    Variant("tolerant", "swarm", "both"),
)


class LostRun(Exception):
    """A job has failed, or cannot go on without an operator."""


class SoakJob:
    """A submitted job, which trains with momentum in `ctx.state` and then evaluates. A `calm` one does not dawdle."""

    def __init__(self, machines, admin, variant, *, calm=False):
        self.variant = variant
        self.rounds = ROUNDS if calm else FIRST_ROUNDS
        self._machines = machines
        self._admin = admin
        self._directory = machines.directory / "job"
        shutil.rmtree(self._directory, ignore_errors=True)
        self.id = admin.submit_job(self._write_folder(0 if calm else STEP / self._turns))

    @property
    def _turns(self):
        """How many sites train one after the other in a round."""
        return len(self._machines.sites) if self.variant.workflow == "cyclic" else 1

    def _write_folder(self, seconds):
        folder = self._directory / "folder"
        folder.mkdir(parents=True)
        (self._directory / "trained").touch()
        shutil.copy(stateful.__file__, folder)
        common = {
            "min_clients": 2 if self.variant.kind == "tolerant" else 0,
            "max_status_report_interval": INTERVAL,
            "progress_timeout": PROGRESS_TIMEOUT,
        }
        training = {"use": self.variant.workflow, "num_rounds": self.rounds, "key_metric": "first"}
        document = {
            "name": "soak",
            "sites": list(self._machines.sites),
            "secure": self.variant.kind == "secure",
            "wait_for_sites": 86400,
            "model": "stateful:initial_model",
            "executor": {"module": "stateful"},
            "params": {"size": SIZE, "seconds": seconds, "gates": str(self._directory)},
            "workflows": [training | common, {"use": "cross_site_eval"} | common],
        }
        (folder / "job.yaml").write_text(yaml.safe_dump(document))
        return folder

    def trained(self):
        """How often `train` was called, by site and round."""
        lines = map(str.split, (self._directory / "trained").read_text().splitlines())
        return Counter((site, int(round)) for site, round in lines)

    def meta(self):
        if self._machines.given_up:
            raise LostRun(self._machines.given_up)
        meta = self._admin.get_job_meta(self.id)
        if meta["error"]:
            raise LostRun(f"{meta['status']}: {meta['error']}")
        return meta

    def committed(self, meta=None):
        """How many rounds the job has committed. All of them count once it has left its training behind."""
        meta = meta or self.meta()
        if meta["workflow"] == "cross_site_eval":
            return self.rounds
        return 0 if meta["round"] is None else meta["round"] + 1

    def until(self, condition, what):
        """Wait until `condition` holds for the job's meta, or the job has completed. Commits extend the wait."""
        committed = None
        while (meta := self.meta())["status"] != COMPLETED and not condition(meta):
            if self.committed(meta) != committed:
                committed = self.committed(meta)
                due = time.monotonic() + PATIENCE
            if time.monotonic() > due:
                raise LostRun(f"{what} did not come in {PATIENCE} s: {meta}")
            time.sleep(0.05)
        return meta

    def next_commit(self):
        before = self.committed()
        self.until(lambda meta: self.committed(meta) > before, "a commit")

    def complete(self):
        self.until(lambda meta: False, "the job's end")

    def stop(self):
        self._admin.stop_job(self.id)
        self.complete()

    def resume(self):
        self.rounds = ROUNDS
        self._admin.resume_job(self.id, overrides={f"{self.variant.workflow}.num_rounds": ROUNDS})
        self.until(lambda meta: meta["workflow"] == self.variant.workflow, "the training's return")

    def collect(self):
        """Download and delete the completed job. Returns the digests of its models, and its final evaluation."""
        with tempfile.TemporaryDirectory() as download:
            result = self._admin.download_job_result(self.id, download)
            training, evaluation = result.workflows
            if (rounds := [entry["round"] for entry in training["rounds"]]) != list(range(ROUNDS)):
                raise LostRun(f"its result lists the rounds {rounds}")
            if set(digests := model_digests(result)) != {"last", "best"}:
                raise LostRun(f"its download has only {sorted(digests)}")
        self._admin.delete_job(self.id)
        return digests, evaluation
