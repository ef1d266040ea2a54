"""A command with several ranks. Two forked processes and a pipe stand in for a launcher and its collectives."""

import numpy as np
import pytest

from tests.executors.conftest import only_command
from tests.executors.job_process import JobProcess

TWO_RANKS = """
import multiprocessing
ends = multiprocessing.Pipe()
child = os.fork()
rank = 0 if child else 1
pipe = ends[rank]
ends[1 - rank].close()
os.environ["{variable}"] = str(rank)

def broadcast(value):
    if rank == 0:
        pipe.send(value)
        return value
    return pipe.recv()

def train():
    model = flare.receive()
    w = broadcast(model and model.params["w"])
    if rank == 1:
        pipe.send(w + flare.state.get("step", 1))
        flare.state["step"] = 100
        return flare.send(flare.FLModel(params={{"w": w - 1}}))
    flare.state["step"] = 10
    flare.send(flare.FLModel(params={{"w": pipe.recv()}}))

{loop}
Path(f"ended-{{rank}}").touch()
if child:
    assert os.waitpid(child, 0)[1] == 0
"""
LOOPS = {
    "every rank loops": "while flare.is_running(): train()",
    "every rank asks twice": "while flare.is_running() and flare.is_running(): train()",
    "every rank asks, and rank 0 decides": "while broadcast(flare.is_running()): train()",
    "only rank 0 asks": "while broadcast(rank == 0 and flare.is_running()): train()",
    "only rank 1 asks": "while flare.is_running() if rank else flare.receive(): train()",
}


@only_command
@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_all_ranks_take_part_in_each_task_and_leave_their_loops_at_the_end(site, loop):
    site.load(TWO_RANKS.format(loop=loop, variable="RANK"))
    assert [site.run({"w": np.full(1, start)}).weights["w"].item() for start in (1.0, 2.0)] == [2, 102]
    site.executor.close()
    assert sorted(path.name for path in site.folder.glob("ended-*")) == ["ended-0", "ended-1"]
    assert site.warnings == []


@only_command
def test_a_process_whose_local_rank_says_that_it_is_not_distributed_gets_the_tasks(site):
    site.load("while flare.is_running(): flare.send(flare.receive())", env={"LOCAL_RANK": "-1"})
    assert site.run({"w": np.ones(1)}).weights["w"].item() == 1


@only_command
def test_every_rank_starts_from_the_state_that_rank_zero_saved(site):
    process = JobProcess(site, TWO_RANKS.format(loop=LOOPS["every rank loops"], variable="LOCAL_RANK"))
    assert process.train(0) == {"w": 1}
    process.restart(committed=0)
    assert process.train(1) == {"w": 10}


@only_command
def test_the_other_ranks_leave_their_loops_when_rank_zero_ends_early(site):
    loop = "while flare.is_running():\n    train()\n    if rank == 0: sys.exit()"
    site.write("both.sh", "python train.py | cat")  # like a launcher, it lasts until every rank has ended
    site.load(TWO_RANKS.format(loop=loop, variable="RANK"), program="sh both.sh")
    assert [site.run({"w": np.full(1, start)}).weights["w"].item() for start in (1.0, 2.0)] == [2, 12]
