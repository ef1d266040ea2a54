"""What changes for a role when many simulated sites run in one process, as on the backends `pool` and `ray`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..tensors.origin import Origin
from ..tensors.packed import Packed


@dataclass(frozen=True)
class SharedProcess:
    """The process that a role shares with up to thousands of other sites' roles.

    Such a role reports its actions less often, and leaves the receipt of a result to the first result site.
    """

    write_model: Callable[[Packed, Path, Origin], str]
    """Writes a result's file once for all the sites, and returns its SHA-256."""
