"""The values that workflows send, commit and keep in `ctx.state`, as bytes and attached models.

They are plain values (see `tensors/plain.py`), and the engine's own models, scores and updates.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import msgspec

from ..codec import pack_value, unpack_value
from ..errors import Error, ProtocolError
from ..tensors.model import Model, model_of, source_of
from ..tensors.packed import Packed, Source, pack_arrays
from ..tensors.plain import Builder, Flattener
from ..tensors.snapshot_file import SnapshotFile
from .records import Score, Update


class EncodedValue(NamedTuple):
    """A value that is ready to be sent, and what the gate has to know of its contents."""

    body: bytes
    models: list[Source]
    scores: list[tuple[str, Score]]
    """Each score in it, with its place within the value, such as `['best']`."""
    has_updates: bool


@dataclass
class _Flattener(Flattener):
    """The encoder of plain values, extended by models, scores and updates. It collects those that it meets."""

    models: list[Source] = field(default_factory=list)
    scores: list[tuple[str, Score]] = field(default_factory=list)
    has_updates: bool = False
    as_sent: Callable[[Score], Score] | None = None

    def flatten_other(self, value: Any, path: str) -> Any:
        match value:
            case _ if self.exact:
                pass
            case Model():
                self.models.append(source_of(value))
                return ["best model" if value._is_best else "model", len(self.models) - 1]
            case Score():
                sent = value if self.as_sent is None else self.as_sent(value)
                self.scores.append((path.removeprefix(self.name), sent))
                return [
                    "score",
                    msgspec.to_builtins(sent, builtin_types=[bytes], enc_hook=lambda number: number.item()),
                ]
            case Update(model, score):
                # A refused update holds only the model that training started from.
                self.has_updates |= not (isinstance(score, Score) and score.refused)
                return ["update", self.flatten(model_of(source_of(model)), path), self.flatten(score, path)]
        return super().flatten_other(value, path)


@dataclass
class _Builder(Builder):
    """The decoder of plain values, extended likewise. It puts the attached models back in their places."""

    models: Sequence[Source] = ()

    def build_other(self, node: Any) -> Any:
        match node:
            case ["model", int(index)]:
                return model_of(self.models[index])
            case ["best model", int(index)]:
                return model_of(self.models[index], is_best=True)
            case ["score", fields]:
                return msgspec.convert(fields, Score)
            case ["update", ["model", int(index)], ["score", fields]]:
                return Update(model_of(self.models[index]), msgspec.convert(fields, Score))
        return super().build_other(node)


def encode_value(
    value: object, name: str, exact: bool = False, as_sent: Callable[[Score], Score] | None = None
) -> EncodedValue:
    """Encode `value`, which errors call `name`, as a body and the models that go with it.

    Its arrays are copied into one last model, so that they travel as bulk, whatever their size. With `exact`, whatever
    would come back as another type is refused. `as_sent` gives what is encoded in the place of each score.
    """
    flattener = _Flattener(name, exact, as_sent=as_sent)
    tree = flattener.flatten(value, name)
    arrays: list[Source] = [pack_arrays(flattener.arrays)] if flattener.arrays else []
    try:
        body = pack_value((bool(arrays), tree))
    except UnicodeEncodeError:
        raise Error(f"{name} holds text that is not valid Unicode") from None
    return EncodedValue(body, flattener.models + arrays, flattener.scores, flattener.has_updates)


def to_bytes(value: object, name: str, exact: bool = False) -> tuple[bytes, list[Source]]:
    """Return only the body and the models of `encode_value`. Others may get them, so scores lose their histograms."""
    encoded = encode_value(value, name, exact, as_sent=_without_histograms)
    return encoded.body, encoded.models


def _without_histograms(score: Score) -> Score:
    parts = score.pooled.items()
    bare = {name: replace(part, histogram=b"", overall=math.nan) for name, part in parts if part.histogram}
    return replace(score, pooled=score.pooled | bare)


async def from_bytes(body: bytes, models: Sequence[Source]) -> Any:
    """Rebuild what `to_bytes` encoded. Its arrays are fetched now, and its models only when they are read."""
    has_arrays, tree = unpack_body(body)
    arrays = (await models[-1].load()).copy() if has_arrays and models else {}
    return _rebuild(tree, _Builder(arrays, needs_torch=False, models=models))


def freeze(value: object, name: str) -> SnapshotFile:
    """Encode a value that must come back with the very same types, as `ctx.state` must."""
    body, models = to_bytes(value, name, exact=True)
    return SnapshotFile(body, cast(list[Packed], models))


def thaw(stored: SnapshotFile) -> Any:
    """Rebuild what `freeze` encoded."""
    _, tree = unpack_body(stored.body)
    # A job that imports PyTorch inside `train` has not done so yet in a new process.
    return _rebuild(tree, Builder(stored.models[0].copy() if stored.models else {}, needs_torch=True))


def unpack_body(body: bytes) -> tuple[bool, Any]:
    """Return whether the last attached model holds the value's loose arrays, and the value's tree."""
    match unpack_value(body):
        case [bool(has_arrays), tree]:
            return has_arrays, tree
    raise ProtocolError("a peer sent a malformed value: it has no tree")


def _rebuild(tree: Any, builder: Builder) -> Any:
    try:
        return builder.build(tree)
    except (ValueError, TypeError, LookupError, OverflowError, msgspec.ValidationError) as error:
        raise ProtocolError(f"a peer sent a malformed value: {error}") from None


NO_STATE = freeze({}, "ctx.state")
