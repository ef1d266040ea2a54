"""The tensors that job.yaml's `weights.local` keeps at each site.

The engine, the workflows and the wire know only the rest of the model, its *shared* tensors. The local ones travel
between the engine and the job's code as a part of the site's saved state, and so are written and rolled back with it.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec import Struct

from ..codec import decode, encode
from ..errors import Error, ProtocolError, too_new
from .entries import Entries
from .layout import Tensor
from .packed import Packed, Weights, pack
from .snapshot_file import SnapshotFile

FORMAT = 1
_MARK = b"ccwf-local"  # begins the body of a state that has local tensors. Any other begins with a MessagePack array


class LocalTensors(NamedTuple):
    """One site's values of the local tensors, and their places among the shared ones."""

    values: Packed
    order: tuple[str, ...]
    """The names of the whole model, since a list of weights depends on their order."""

    def joined_with(self, shared: Packed) -> Packed:
        """The whole model."""
        return _gathered(self.in_order([*shared.layout.by_name, *self.values.layout.by_name]), shared, self.values)

    def in_order(self, names: Iterable[str]) -> list[str]:
        """Sort names as the whole model has them. Any that a workflow has added to the model come last."""
        places = {name: place for place, name in enumerate(self.order)}
        return sorted(names, key=lambda name: places.get(name, len(places)))

    def replaced_from(self, model: Packed) -> "LocalTensors":
        """These tensors with the values that `model` has for them. Those that it lacks stay as they are."""
        return self._replace(values=_gathered(self.values.layout.by_name, self.values, model))


def part_of(model: Packed, names: Collection[str]) -> Packed:
    """A copy of those of the model's tensors that are in `names`."""
    return _gathered([name for name in model.layout.by_name if name in names], model)


def _gathered(names: Iterable[str], *models: Packed) -> Packed:
    """Copy the named tensors into one model, each from the last of `models` that has it."""
    described: dict[str, Tensor] = {}
    views: Weights = {}
    for model in models:
        described |= model.layout.by_name
        views |= model.views()
    tensors = [described[name] for name in names]
    return pack(Entries(tensors, {tensor.name: views[tensor.name] for tensor in tensors}))


class _Format(Struct):
    """The one field that the stored form has in every format. It is read first, so that a newer one can be named."""

    format: int


class _Stored(_Format):
    """The body of a state that has local tensors. Their values are its last model."""

    order: tuple[str, ...]
    state: bytes
    """The body of `ctx.state`."""


def with_local_tensors(state: SnapshotFile, local: LocalTensors | None) -> SnapshotFile:
    """Put a frozen `ctx.state` and the local tensors into the one state that a site saves."""
    if local is None:
        return state
    return SnapshotFile(_MARK + encode(_Stored(FORMAT, local.order, state.body)), [*state.models, local.values])


def local_tensors_in(saved: SnapshotFile) -> LocalTensors | None:
    return without_local_tensors(saved)[1]


def with_other_local_tensors(saved: SnapshotFile, local: LocalTensors | None) -> SnapshotFile:
    """A saved state with the same `ctx.state`, and `local` in the place of its local tensors."""
    return with_local_tensors(without_local_tensors(saved)[0], local)


def without_local_tensors(saved: SnapshotFile) -> tuple[SnapshotFile, LocalTensors | None]:
    """Take apart what `with_local_tensors` has put together."""
    if not saved.body.startswith(_MARK):
        return saved, None
    body = saved.body.removeprefix(_MARK)
    if (version := decode(body, _Format).format) > FORMAT:
        raise Error(too_new("the file of this site's local tensors", version, FORMAT))
    if not saved.models:
        raise ProtocolError("a saved state lacks its local tensors")
    stored = decode(body, _Stored)
    return SnapshotFile(stored.state, list(saved.models[:-1])), LocalTensors(saved.models[-1], stored.order)
