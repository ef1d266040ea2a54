"""The ways in which a job's training code can be run."""

from .command import CommandExecutor
from .function import FunctionExecutor
from .script import ScriptExecutor

__all__ = ["CommandExecutor", "FunctionExecutor", "ScriptExecutor"]
