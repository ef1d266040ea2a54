"""`ccwf.client.state`, a script's `ctx.state`."""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from ..tensors.packed import Weights, pack_arrays
from ..tensors.snapshot_file import SnapshotFile
from ..workflow.value_codec import NO_STATE


class ScriptState(MutableMapping[str, Any]):
    """A mapping of plain values and arrays that last from task to task, and go back with the job to its last commit.

    It forwards to the dict of the script's current run, so it can be imported before any run has begun.
    """

    def __init__(self, current: Callable[[], dict[str, Any]]) -> None:
        self._current = current

    def __getitem__(self, key: str) -> Any:
        return self._current()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._current()[key] = value

    def __delitem__(self, key: str) -> None:
        del self._current()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._current())

    def __len__(self) -> int:
        return len(self._current())

    def __repr__(self) -> str:
        return "ccwf.client.state"


def arrays_of(state: SnapshotFile) -> Weights:
    """The arrays of a frozen state. As its body and these, a state is passed on and kept without importing PyTorch."""
    return state.models[0].views() if state.models else {}


def joined_state(body: bytes, arrays: Weights) -> SnapshotFile:
    """The frozen state that has this body and these arrays."""
    return NO_STATE if body == NO_STATE.body else SnapshotFile(body, [pack_arrays(arrays)] if arrays else [])
