"""Test a workflow in memory: the real engine, in this process, on a clock that skips every wait."""

from .faults import Delay, Lose, Restart
from .running import run_job, run_workflow

__all__ = ["Delay", "Lose", "Restart", "run_job", "run_workflow"]
