"""The processes of a trainer with several devices."""

import atexit
import os
import subprocess
import sys
from contextlib import suppress
from typing import Any

from ...errors import Error
from ..api import init
from ..socket_link import VARIABLE

EXIT_PATIENCE = 60  # seconds that rank 0 waits for each process that Lightning has started, once the script is through


def check_launcher(trainer: Any) -> None:
    """Refuse a way of starting ranks that cannot work in a job, and see to the end of those that Lightning starts."""
    init(trainer.global_rank)
    if getattr(trainer.strategy, "_start_method", "popen") != "popen":
        raise Error("a patched trainer cannot start new processes for each fit, as ddp_spawn does. Use strategy='ddp'")
    if trainer.num_devices * trainer.num_nodes > 1 and VARIABLE not in os.environ:
        raise Error(
            "a trainer with several devices needs processes of its own. Run the script as a command, "
            "as in 'executor: {command: python train.py}', or give the trainer devices=1"
        )
    if hasattr(trainer.strategy.launcher, "procs"):
        atexit.register(_await_other_ranks, trainer.strategy.launcher)


def _await_other_ranks(launcher: Any) -> None:
    """Let the other ranks finish the script. Lightning does not wait for them, and the job would stop them."""
    if hasattr(sys, "last_value"):  # the script has raised, and they may be stuck in a collective
        return
    init().release_other_ranks()
    for process in launcher.procs:
        with suppress(subprocess.TimeoutExpired):
            process.wait(EXIT_PATIENCE)
