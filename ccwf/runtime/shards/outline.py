"""A model's description, which is sent to a site that must not be offered the model's numbers."""

from typing import Any

import numpy as np

from ...codec import decode, encode
from ...errors import ProtocolError
from ...tensors.buffers import Bytes
from ...tensors.frozen.selection import without
from ...tensors.frozen.split_model import FrozenPart, Split, SplitModel, SplitSource
from ...tensors.layout import Layout, Tensor, TensorError, layout_of
from ...tensors.model import Model, model_of, source_of
from ...tensors.packed import Packed, Source


class Outline:
    """A `Source` of which only the layout is known, so that code which compares layouts can take it for a model."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    async def read(self, offset: int, length: int) -> Bytes:
        return (await self.load()).data

    async def load(self) -> Packed:
        raise TensorError("only the description of this model is here")


def describe(layout: Layout, frozen: FrozenPart | None = None) -> tuple[bytes, Model | None]:
    """A layout as a value for a message. A `frozen` part goes along by its digest, and is fetched only if need be."""
    if frozen is None:
        return encode(layout.tensors), None
    nothing = Packed(Layout(()), np.empty(0, np.uint8))
    return encode(layout.tensors), model_of(SplitModel(frozen.layout, nothing, frozen))


def describe_model(model: Packed) -> tuple[bytes, Model | None]:
    return describe(model.layout, model.frozen if isinstance(model, SplitModel) else None)


def outline_of(described: Any) -> Source:
    """What `describe` was given: an `Outline`, or a `SplitSource` whose changing part is one."""
    match described:
        case [bytes(tensors), None]:
            return Outline(layout_of(decode(tensors, tuple[Tensor, ...])))
        case [bytes(tensors), Model() as model] if isinstance(split := source_of(model), Split):
            layout = layout_of(decode(tensors, tuple[Tensor, ...]))
            changing = Outline(without(layout, split.frozen.layout.offsets))
            return SplitSource(layout, changing, split.frozen, split.digest)
    raise ProtocolError("a peer sent a malformed description of a model")
