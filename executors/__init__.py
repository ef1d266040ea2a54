"""The ways in which a job's training code can be run."""

from .function import FunctionExecutor

__all__ = ["FunctionExecutor"]
