"""What changes for a role when many simulated sites run in one process, as on the backends `pool` and `ray`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from ..tensors.packed import Packed

WriteResult: TypeAlias = Callable[[Packed, Path], str]
"""Writes a model or an output to that path, and returns the file's SHA-256."""


@dataclass(frozen=True)
class SharedProcess:
    """The process that a role shares with up to thousands of other sites' roles.

    Such a role reports its actions less often, and leaves the receipt of a result to the first result site.
    """

    write_once: Callable[[Packed, Path, WriteResult], str]
    """Has a result's file written once for all the sites, and returns its SHA-256."""
