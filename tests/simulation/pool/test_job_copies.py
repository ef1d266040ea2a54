"""A worker's copies of a job, with the worker in this process."""

import gc
import logging
import math
import sys
import textwrap

import pytest

from ccwf.execution.calls import Call, Task
from ccwf.job.files.bundle import make_bundle
from ccwf.job.load import load_job
from ccwf.job.orders import make_order
from ccwf.simulation.loopback import SUBMITTER
from ccwf.simulation.pool import job_copies as copies
from ccwf.simulation.pool.worker import Batch, PoolWorker, WorkerSetup
from tests.end_to_end.harness import write_job

SITES = ("a", "b", "c")


@pytest.fixture
def evaluate(tmp_path, monkeypatch, caplog):
    """Gives a function that makes a worker, and has it evaluate `expression` for each of some sites in turn."""
    workers = []

    def evaluate(definitions, expression, sites="abab", reaches_logs=True, **keys):
        code = f"{textwrap.dedent(definitions)}\ndef evaluate(weights, ctx):\n"
        job = write_job(tmp_path, f"{code}    return ccwf.Result(metrics={{'value': {expression}}})", **keys)
        bundle = make_bundle(job)
        order = make_order(load_job(job), bundle.digest, {}, SITES, SUBMITTER)
        places = {"server_directory": str(tmp_path / "server"), "sites_directory": str(tmp_path / "sites")}
        setup = WorkerSetup(order, bundle.data, scratch=str(tmp_path), data={}, reaches_logs=reaches_logs, **places)
        workers.append(PoolWorker(setup))
        return [workers[0].run(Batch([Call(Task.EVALUATE, site)]))[0] for site in sites]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(logging.getLogger("ccwf.engine"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("ccwf.engine"), "propagate", True)
    caplog.set_level(logging.NOTSET, "ccwf.engine")  # so that the level that the worker sets is undone
    for name in ("task", "toy"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield evaluate
    workers[0].close()
    gc.unfreeze()
    for name in ("task", "toy"):
        sys.modules.pop(name, None)


def test_a_file_to_hand_over_fails_its_task_on_a_node_without_the_workspace(evaluate):
    without, writing = evaluate("", "ctx.site == 'b' and ctx.output('x').write_text('x')", "ab", reaches_logs=False)
    assert without.outcome.error is None
    assert "does not share the workspace" in writing.outcome.error


def values(results):
    assert [done.outcome.error for done in results] == [None] * len(results)
    return [done.outcome.score.metrics["value"] for done in results]


@pytest.mark.parametrize(
    ("definitions", "count"),
    [
        ("SEEN = {'deep': [[]]}", "SEEN['deep'][0].append(1) or len(SEEN['deep'][0])"),
        ("A = np.zeros((2, 2), order='F')", "np.add(A, 1, out=A)[0, 0]"),
        ("import itertools; COUNT = itertools.count(1)", "next(COUNT)"),
        ("COUNT = (n for n in (1, 2, 3, 4))", "next(COUNT)"),
        ("class Seen:\n    all = []", "Seen.all.append(1) or len(Seen.all)"),
        ("def see(seen=[]):\n    seen.append(1)\n    return len(seen)", "see()"),
        ("see = (lambda seen: lambda: seen.append(1) or len(seen))([])", "see()"),
        ("import functools; seen = functools.cache(lambda: [])", "seen().append(1) or len(seen())"),
        ("import functools; seen = functools.lru_cache(lambda: []); seen()", "seen().append(1) or len(seen())"),
        (
            "class Rows:\n    def __getstate__(self):\n        return {}\nROWS = Rows(); ROWS.seen = []",
            "ROWS.seen.append(1) or len(ROWS.seen)",
        ),
        ("A = np.zeros(1); B = A.view(); B.flags.writeable = False; del A", "np.add(B.base, 1, out=B.base)[0]"),
        ("import torch; W = torch.nn.Parameter(torch.ones(()))", "W.backward() or W.grad"),
        ("import torch; W = torch.zeros(2, 2, dtype=torch.bfloat16).T", "float(W.data.add_(1)[0, 0])"),
        ("toy.SEEN = []", "toy.SEEN.append(1) or len(toy.SEEN)"),
        (
            "import random; random.seed(1); R = [random.random() for _ in 'abcd']; random.seed(1)",
            "R.index(random.random()) + 1",
        ),
        ("R = np.random.default_rng(1); ALL = list(np.random.default_rng(1).random(4))", "ALL.index(R.random()) + 1"),
        ("", "Path(str(len(os.listdir()))).touch() or sum(map(str.isdigit, os.listdir()))"),
        (
            "import torch; torch.manual_seed(1); R = [torch.rand(1) for _ in 'abcd']; torch.manual_seed(1)",
            "R.index(torch.rand(1)) + 1",
        ),
        ("Path('log').touch()", "Path('log').write_text(Path('log').read_text() + '.')"),
        ("[Path(str(n)).touch() for n in range(300)]", "Path('7').write_text(Path('7').read_text() + '.')"),
    ],
)
def test_whatever_a_site_changes_is_its_own(evaluate, definitions, count):
    results = evaluate(definitions, count)
    assert values(results) == [1, 1, 2, 2]
    assert all(done.kept for done in results)


READING = """
    import dataclasses, enum, functools, logging, re, typing

    print("imported")
    TABLE = np.arange(9.0)
    NAMES = {"pattern": re.compile("a"), "log": logging.getLogger("a"), "path": Path(__file__)}
    Rows = typing.List[int]

    class Kind(enum.Enum):
        ONE = 1

    @dataclasses.dataclass
    class Point:
        x: int = 1

        @property
        def twice(self):
            return 2 * self.x

        @functools.cached_property
        def half(self):
            return self.x / 2

    ORIGIN = Point()
    load = functools.lru_cache(lambda name: [name])
    ROWS = load("rows")
"""


def test_sites_that_change_nothing_share_one_import_and_have_no_folder(evaluate, tmp_path):
    results = evaluate(
        READING, "np.random.seed(ctx.seed) or TABLE.sum() + ORIGIN.twice + Point().half + Kind.ONE.value"
    )
    assert values(results) == [39.5] * 4
    assert not any(done.kept for done in results)
    assert "".join(path.read_text() for path in tmp_path.glob("sites/*/log.jsonl")).count("imported") == 1
    assert not list(tmp_path.glob("sites/*/code"))


def test_tensors_that_are_only_read_are_shared(evaluate):
    definitions = "import torch; NET = torch.nn.BatchNorm1d(2).eval(); X = torch.ones(3, 2)[::2]; S = X.to_sparse()"
    results = evaluate(definitions, "float(NET(X).detach().round().sum())")
    assert (values(results), any(done.kept for done in results)) == ([4] * 4, False)


def test_a_read_only_array_is_not_read_after_each_task(evaluate):
    definitions = "X = np.zeros(1); ALIAS = X.ctypes.data; X.flags.writeable = False"
    [done] = evaluate(definitions, "ctypes.memset(ALIAS, 1, 1) and 1", "a")
    assert (done.outcome.error, done.kept) == (None, False)


@pytest.fixture
def crowded(monkeypatch):
    monkeypatch.setattr(copies, "KEPT_BYTES", -math.inf)
    monkeypatch.setattr(copies, "FEWEST_KEPT", 2)
    monkeypatch.setattr(copies, "SPARE_BYTES", 0)


def test_a_crowded_worker_forgets_no_sites_variables(evaluate, crowded):
    assert values(evaluate("SEEN = []", "SEEN.append(1) or len(SEEN)", "abcabc")) == [1, 1, 1, 2, 2, 2]


def test_a_job_whose_variables_do_not_fit_in_memory_is_refused(evaluate, crowded, monkeypatch):
    monkeypatch.setattr(copies, "SPARE_BYTES", math.inf)
    assert [done.outcome.error for done in evaluate("SEEN = []", "SEEN.append(1) or 1", "ab")] == [None, copies.NO_ROOM]


def test_a_crowded_worker_gives_up_the_copy_of_a_stateless_job_that_has_waited_longest(evaluate, crowded):
    results = evaluate("SEEN = []", "SEEN.append(1) or len(SEEN)", "abacab", stateless=True)
    assert values(results) == [1, 1, 2, 1, 3, 1]


def test_a_site_that_only_writes_files_loses_nothing_with_its_copy(evaluate, crowded, monkeypatch):
    monkeypatch.setattr(copies, "SPARE_BYTES", math.inf)
    results = evaluate("", "Path('log').touch() or Path('log').write_text(Path('log').read_text() + '.')", "abcabc")
    assert (values(results), any(done.own_variables for done in results)) == ([1, 1, 1, 2, 2, 2], False)


def test_changing_a_file_that_is_too_large_to_copy_for_each_site_is_refused(evaluate, monkeypatch):
    monkeypatch.setattr(copies, "LINKED_FROM", 1)
    [done] = evaluate("", "Path('job.yaml').write_text('')", "a")
    assert "changed its file job.yaml" in done.outcome.error
