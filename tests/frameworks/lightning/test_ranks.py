"""A patched trainer with two ranks on the CPU, which gloo connects."""

import psutil
import pytest

from tests.executors.conftest import only_command
from tests.executors.job_process import JobProcess
from tests.frameworks.lightning.line import USUAL_LOOP, script

TWO_RANKS = """
options.update(devices=2, strategy="ddp")
rank = int(os.environ.get("LOCAL_RANK", 0))
pl.seed_everything(1)
torch.manual_seed(rank)
flare.init({rank})
"""
TORCHRUN = "torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
RECORD = "Path(f'rank-{rank}').write_text(repr(model.w.item()))"
EVERY_RANK_LOOPS = script(TWO_RANKS.format(rank="rank='0'"), USUAL_LOOP) + RECORD
RANK_ZERO_DECIDES = script(TWO_RANKS.format(rank=""), USUAL_LOOP).replace(
    "while flare.is_running():", "while trainer.strategy.broadcast(rank == 0 and flare.is_running()):"
)


@only_command
@pytest.mark.parametrize(
    ("code", "program"),
    [
        (EVERY_RANK_LOOPS, "python"),
        (
            RANK_ZERO_DECIDES.replace("\nwhile ", "\ntrainer.strategy.setup_environment()\nwhile ") + RECORD,
            TORCHRUN,
        ),
    ],
    ids=["started by Lightning, and every rank loops", "started by torchrun, and rank 0 decides"],
)
def test_two_ranks_answer_each_task_and_recover_exactly(site, code, program):
    loopback = next(name for name in psutil.net_if_addrs() if name.startswith("lo"))
    arguments = {"program": program, "tasks": ["train", "evaluate"], "env": {"GLOO_SOCKET_IFNAME": loopback}}
    process = JobProcess(site, code, **arguments)
    first = process.train(0, w=3)["w"]
    second = process.train(1, w=first)["w"]
    assert second < first < 3
    process.restart(committed=0)
    assert process.evaluate(1, w=5)["val/w"] == 5
    assert process.train(1, w=first)["w"] == second
    process.finish()
    assert [float((site.folder / f"rank-{rank}").read_text()) for rank in (0, 1)] == [second, second]
    assert process.warnings == []
