"""The job that a seed draws: its settings, its folder, and what it comes to without faults."""

import functools
import json
import sys
import types
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ccwf.controllers import CrossSiteEval, Cyclic, Swarm
from ccwf.job.files.bundle import pack
from ccwf.job.load import load_job
from tests.support.federation import run_job
from tests.support.same_model import tensor_digest

from . import private, training
from .training import MAX_ROUNDS

SITES = ("east", "north", "south", "west")
INTERVAL = 60  # max_status_report_interval
PROGRESS_TIMEOUT = 120
DAY = 86400
EVALUATION = "cross_site_eval"
KINDS = {1: "frozen", 2: "bits", 3: "secure", 11: "frozen", 12: "bits", 13: "unrepeatable"}
KINDS |= {4: "private", 14: "private and secure"}
"""By the seed modulo 20, or else `plain`. `unrepeatable` is a secure job whose code never gives one result twice."""
_MODULE = "chaos_training"
_SOURCES = {f"{_MODULE}.py": Path(training.__file__).read_bytes()}
_PRIVATE_SOURCES = _SOURCES | {"chaos_private.py": Path(private.__file__).read_bytes()}


@dataclass(frozen=True, kw_only=True)
class Job:
    kind: str
    workflow: str
    sites: tuple[str, ...]
    size: int
    frozen: bool
    """Whether the model has a tensor that the updates leave out."""
    shards: int | str
    bits: int | None
    rounds: int
    """With how many it ends. A resume raises `num_rounds` to that."""
    num_rounds: int
    min_clients: int
    on_error: str
    wait_for_sites: int

    @classmethod
    def draw(cls, seed, rng):
        kind = KINDS.get(seed % 20, "plain")
        if kind.startswith("private"):
            return cls._draw_private(kind, rng)
        in_floats = kind in ("plain", "frozen")
        is_secure = kind in ("secure", "unrepeatable")
        workflow = rng.choice(["swarm", "cyclic"]) if in_floats else "swarm"
        min_clients = 0 if is_secure else rng.choice([0, 2, 2])
        rounds = rng.choice([2, 2, 2, 3, 3, 3, MAX_ROUNDS])
        return cls(
            kind=kind,
            workflow=workflow,
            sites=SITES[: rng.choice([3, 3, 3, 3, 4])],
            size=rng.choice([4, 4, 4, 9000 if in_floats else 20_000]),  # a large model is not inside its message
            frozen=kind == "frozen" or (not in_floats and rng.random() < 0.3),
            shards=rng.choice([1] * (4 if in_floats else 1) + [2, "all"]) if workflow == "swarm" else 1,
            bits=None if in_floats else rng.choice([8, 16, 32] + [None] * is_secure),
            rounds=rounds,
            num_rounds=rng.randrange(1, rounds) if rng.random() < 0.1 else rounds,
            min_clients=min_clients,
            on_error=rng.choice(["fail", "absent"]) if min_clients else "fail",
            wait_for_sites=rng.choice([0, 0, DAY, DAY, DAY, INTERVAL]),
        )

    @classmethod
    def _draw_private(cls, kind, rng):
        rounds = rng.randint(2, MAX_ROUNDS)
        strict = {"min_clients": 0, "on_error": "fail", "wait_for_sites": rng.choice([0, DAY, DAY, INTERVAL])}
        plain = {"workflow": "noisy", "size": 4, "frozen": False, "shards": 1, "bits": None}
        sites = SITES[: rng.choice([2, 3] if kind == "private" else [3, 4])]
        return cls(kind=kind, sites=sites, rounds=rounds, num_rounds=rounds, **strict, **plain)

    @property
    def secure(self):
        return self.kind in ("secure", "unrepeatable", "private and secure")

    @property
    def private(self):
        return self.kind.startswith("private")

    @property
    def has_journal(self):
        """Whether its sites keep a journal of sums, whose loss stops the job for good."""
        return self.secure or self.private

    @property
    def is_repeatable(self):
        return self.kind != "unrepeatable" and not self.private

    def changed(self, changes):
        """The job after a resume with these overrides."""
        names = {key.rpartition(".")[2]: value for key, value in changes.items()}
        return replace(self, **{name: value for name, value in names.items() if hasattr(self, name)})

    def write(self, folder):
        """Write the job's folder, and return its bundle."""
        common = {
            "min_clients": self.min_clients,
            "on_error": self.on_error,
            "max_status_report_interval": INTERVAL,
            "progress_timeout": PROGRESS_TIMEOUT,
        }
        first = {"use": self.workflow, "num_rounds": self.num_rounds, "key_metric": "m"} | self._aggregation()
        second = {"use": EVALUATION}
        if self.private:
            second = {"use": "chaos_private:Noisy", "name": "count", "num_rounds": 1}
            first = second | {"name": self.workflow, "num_rounds": self.num_rounds}
        document = {
            "name": "chaos",
            "sites": self.sites,
            "secure": self.secure,
            "wait_for_sites": self.wait_for_sites,
            "model": f"{_MODULE}:model",
            "executor": {"module": _MODULE},
            "params": self._params(),
            "workflows": [first | common, second | common],
        }
        files = (_PRIVATE_SOURCES if self.private else _SOURCES) | {"job.yaml": json.dumps(document).encode()}
        folder.mkdir()
        for name, contents in files.items():
            (folder / name).write_bytes(contents)
        return pack((name, False, contents) for name, contents in files.items())

    def fault_free(self):
        """The digests of its models and its evaluation, if it ran all its rounds at once, unshared and undisturbed.

        Masks change no byte, so the digests are from a run without them, unless it has
        the widths that only masks bring.
        """
        strict = {"num_rounds": self.rounds, "min_clients": 0, "on_error": "fail", "wait_for_sites": 0}
        calm = replace(self, kind="secure" if self.secure else "plain", shards=1, **strict)
        unmasked = calm if self.bits is None else replace(calm, kind="plain")
        return _run_in_one_piece(unmasked)[0], _run_in_one_piece(calm)[1]

    def _aggregation(self):
        return {"shards": self.shards, "bits": self.bits} if self.workflow == "swarm" else {}

    def _params(self):
        return {"size": self.size, "frozen": self.frozen}


@functools.cache
def _run_in_one_piece(job):
    first = {"swarm": Swarm, "cyclic": Cyclic}[job.workflow](
        num_rounds=job.rounds, key_metric="m", **job._aggregation()
    )
    code = {"model": training.model, "train": training.train, "evaluate": training.evaluate}
    outcome = run_job(first, CrossSiteEval(), sites=job.sites, params=job._params(), secure=job.secure, **code)
    return {which: tensor_digest(outcome.model(which)) for which in ("last", "best")}, outcome.workflows[1]


class Code:
    """The job's module as its sites import it, through which a story can spoil a site's data."""

    def __init__(self, job, folder, rng):
        self.sites_with_bad_data = set()
        self._folder = folder
        self._sites = job.sites
        self._noise = None if job.is_repeatable else rng.random
        self._specs = {}
        module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
        module.model = lambda ctx: self._disturbed(training.model(ctx))
        module.train = self._train
        module.rows = self._rows
        module.evaluate = lambda weights, ctx: training.evaluate(self._disturbed(weights), ctx)

    def spec(self, overrides):
        """The job as it is loaded with these overrides. All processes share it, as those of a pool do."""
        if (key := tuple(overrides.items())) not in self._specs:
            self._specs[key] = load_job(self._folder, overrides, self._sites)
        return self._specs[key]

    def _train(self, weights, ctx):
        result = training.train(self._disturbed(weights), ctx)
        if ctx.site in self.sites_with_bad_data:  # only now, so that the task has changed `ctx.state`
            raise ValueError("a row is bad")
        return result

    def _rows(self, value, ctx):
        yield self._disturbed({"w": np.ones((3, 4))}), ["one", "two", "one"]
        if ctx.site in self.sites_with_bad_data:
            raise ValueError("a row is bad")

    def _disturbed(self, weights):
        return weights | {"w": weights["w"] + self._noise()} if self._noise else weights
