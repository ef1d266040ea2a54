"""The options that give a job's values to TensorBoard and MLflow."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click

from .output import say

F = TypeVar("F", bound=Callable[..., Any])
_tensorboard = click.option(
    "--tensorboard", metavar="DIR", help="Write metrics and logged values there, for TensorBoard."
)
_mlflow = click.option("--mlflow", metavar="URI", help="Send them to MLflow, such as http://localhost:5000.")


def tracker_options(command: F) -> F:
    return _tensorboard(_mlflow(command))


def warn(message: str) -> None:
    say(f"warning: {message}", sys.stderr)
