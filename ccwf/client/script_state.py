"""`ccwf.client.state`, a script's `ctx.state`."""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from ..tensors.packed import Weights, pack_arrays
from ..tensors.snapshot_file import SnapshotFile
from ..workflow.value_codec import NO_STATE


class ScriptState(MutableMapping[str, Any]):
    """Plain values and arrays that last from task to task, and go back with the job to its last commit.

    It stands for the dict of whichever run of the script is the current one, so it can be imported at any time.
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
    """A frozen state is its body and these. In that form it is passed on and kept with no need of a framework."""
    return state.models[0].views() if state.models else {}


def joined_state(body: bytes, arrays: Weights) -> SnapshotFile:
    return NO_STATE if body == NO_STATE.body else SnapshotFile(body, [pack_arrays(arrays)] if arrays else [])
