"""The names of a job's results."""

from typing import Literal, TypeAlias

Which: TypeAlias = Literal["last", "best"]
MODELS: tuple[Which, ...] = ("last", "best")
