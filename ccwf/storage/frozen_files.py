"""Finding the files of frozen parts that a recovery folder no longer needs. tensors/snapshot_file.py writes them."""

from collections.abc import Collection
from pathlib import Path

from ..errors import Error
from ..tensors.snapshot_file import FROZEN_PREFIX, frozen_files


def unfinished_frozen_files(directory: Path) -> list[Path]:
    """Those of a process that was killed as it wrote. Call it before this process writes any."""
    return list(directory.glob(f".{FROZEN_PREFIX}*.partial"))


def unused_frozen_files(directory: Path, in_use: Collection[bytes]) -> list[Path]:
    """Those to which no other file refers, and whose digest is not `in_use`, and so will soon be needed again.

    While any other file cannot be read, all are kept.
    """
    kept = {FROZEN_PREFIX + digest.hex() for digest in in_use}
    unused = {path for path in directory.glob(f"{FROZEN_PREFIX}*") if path.name not in kept}
    for path in directory.glob("[a-z]*-v*-r*") if unused else ():
        try:
            unused.difference_update(frozen_files(path))
        except Error:
            return []
    return sorted(unused)
