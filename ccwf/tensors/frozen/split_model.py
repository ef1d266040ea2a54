"""A model as a frozen part, which many models share, and a changing part of its own."""

import functools
import hashlib
import os
import threading
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import xxhash
from msgspec import Meta

from ...codec import encode
from ..arrays import Array, are_equal
from ..buffers import Bytes
from ..layout import Layout, Tensor, TensorError, layout_of
from ..packed import Packed, Source, Weights, mark_constants, non_finite_error
from .selection import SelectedTensors, copy_tensors, without

MIN_FROZEN = 64 * 1024  # bytes. Up to this size, tensors that are left out stay in the model, which is simpler


class FrozenPart(Packed):
    """Tensors that updates leave out. Its layout has only their names, dtypes and shapes, so any model can share it."""

    def __init__(self, layout: Layout, data: Bytes, digest: bytes) -> None:
        super().__init__(layout, data)
        self.digest = digest
        """What `frozen_digest` gives for it."""
        self.files: dict[Path, os.stat_result] = {}
        """The files that this process knows to hold it, each as it was then."""
        self.writing = threading.Lock()

    @functools.cached_property
    def non_finite_names(self) -> frozenset[str]:
        return frozenset(tensor.name for tensor in mark_constants(self).layout.tensors if tensor.non_finite)

    @functools.cached_property
    def checksums(self) -> dict[str, bytes]:
        return _checksums(self)


class FrozenRef(NamedTuple):
    """How a message or a file names a model's frozen part, in place of its bytes."""

    digest: Annotated[bytes, Meta(min_length=32, max_length=32)]
    changing: tuple[Annotated[int, Meta(ge=0)], ...]
    """The positions, in the model's order, of the tensors that are not in that part."""

    def layouts(self, whole: Layout) -> tuple[Layout, Layout]:
        """The layouts of the changing part and of the frozen part."""
        changing = set(self.changing)
        names = {tensor.name for position, tensor in enumerate(whole.tensors) if position not in changing}
        return without(whole, names), frozen_layout(whole, names)


class SplitModel(Packed):
    """A model in this process that is held as its two parts.

    `layout`, `views` and `copy` show the whole model, and cost no more than for any `Packed`. So code that does not
    know of the parts is right. But `data` has to join them, and the engine's own paths use `changing` in its place.
    """

    def __init__(self, layout: Layout, changing: Packed, frozen: FrozenPart) -> None:
        self.layout = layout
        self.changing = changing.described_as(without(layout, frozen.layout.offsets).tensors)
        self.frozen = frozen
        self.digest = frozen.digest
        self.finite = False

    @functools.cached_property
    def data(self) -> Bytes:  # type: ignore[override]
        return Packed(self.layout, copy_tensors(self, self.layout)).data

    def view(self, name: str) -> Array:
        return (self.frozen if name in self.frozen.layout.offsets else self.changing).view(name)

    def views(self) -> Weights:
        return {tensor.name: self.view(tensor.name) for tensor in self.layout.tensors}

    def copy(self) -> Weights:
        copies = self.changing.copy() | self.frozen.copy()
        return {tensor.name: copies[tensor.name] for tensor in self.layout.tensors}

    def described_as(self, tensors: Iterable[Tensor]) -> Packed:
        tensors = tuple(tensors)
        return self if tensors == self.layout.tensors else SplitModel(Layout(tensors), self.changing, self.frozen)

    def check_finite(self) -> None:
        self.changing.check_finite()
        for name in sorted(self.frozen.non_finite_names):
            if not self.layout.by_name[name].non_finite:
                values = self.view(name)
                raise non_finite_error(name, values[~np.isfinite(values)].flat[0])


class SplitSource:
    """A model of two parts, of which either may still be at a peer or in a file. Loading it gives a `SplitModel`."""

    def __init__(self, layout: Layout, changing: Source, frozen: Source, digest: bytes) -> None:
        self.layout = layout
        self.changing = changing
        self.frozen = frozen
        self.digest = digest

    async def read(self, offset: int, length: int) -> Bytes:
        return await self._whole.read(offset, length)

    async def load(self) -> Packed:
        frozen = await self.frozen.load()
        if not isinstance(frozen, FrozenPart):
            frozen = checked_part(frozen, self.digest)
        return SplitModel(self.layout, await self.changing.load(), frozen)

    @functools.cached_property
    def _whole(self) -> SelectedTensors:
        return SelectedTensors(self.layout, [self.changing, self.frozen])


Split = SplitModel | SplitSource


def ref_of(model: Split) -> FrozenRef:
    frozen = model.frozen.layout.offsets
    return FrozenRef(model.digest, tuple(at for at, t in enumerate(model.layout.tensors) if t.name not in frozen))


def changing_part(model: Packed) -> Packed:
    """The part of a model that is its own: all of it, unless it has a frozen part."""
    return model.changing if isinstance(model, SplitModel) else model


def parts_of(model: Packed) -> tuple[Packed, ...]:
    return (model.changing, model.frozen) if isinstance(model, SplitModel) else (model,)


def select(model: Source, skipped: Collection[str]) -> Source:
    """`model` without the `skipped` tensors. Where those are its frozen part, or none, nothing is rearranged."""
    if not isinstance(model, Split):
        return SelectedTensors(without(model.layout, skipped), [model]) if skipped else model
    if model.frozen.layout.offsets.keys() == set(skipped):
        return model.changing
    return SelectedTensors(without(model.layout, skipped), [model.changing, model.frozen])


def packed_without(model: Packed, skipped: Collection[str]) -> Packed:
    """As `select`, for a model that is here. It is copied unless the `skipped` tensors are its frozen part."""
    if isinstance(model, SplitModel) and model.frozen.layout.offsets.keys() == set(skipped):
        return model.changing
    layout = without(model.layout, skipped)
    return Packed(layout, copy_tensors(model, layout))


def names_to_freeze(layout: Layout, left_out: Collection[str]) -> frozenset[str]:
    """The tensors of an update's frozen part, which are none if it leaves out too little, or all."""
    if not left_out:
        return frozenset()
    frozen = [layout.by_name[name] for name in set(left_out) if not layout.by_name[name].extra_state]
    is_worth_it = sum(tensor.nbytes for tensor in frozen) > MIN_FROZEN and len(frozen) < len(layout.tensors)
    return frozenset(tensor.name for tensor in frozen if is_worth_it)


def frozen_layout(whole: Layout, names: Iterable[str]) -> Layout:
    tensors = [whole.by_name[name] for name in sorted(names)]
    if any(tensor.extra_state for tensor in tensors):
        raise TensorError("a model's frozen part cannot hold extra state")
    return layout_of(tuple(Tensor(tensor.name, tensor.dtype, tensor.shape) for tensor in tensors))


def frozen_digest(model: Packed, layout: Layout) -> bytes:
    """The SHA-256 of a frozen part's description and bytes. `model` has its tensors, and may have others."""
    digest = hashlib.sha256(encode([tensor[:3] for tensor in layout.tensors]))
    for name in layout.offsets:
        digest.update(_bytes_of(model, name))
    return digest.digest()


def checked_part(part: Packed, digest: bytes) -> FrozenPart:
    if frozen_digest(part, part.layout) != digest:
        raise TensorError("a model's frozen tensors do not have the digest by which it names them")
    return FrozenPart(part.layout, part.data, digest)


def has_tensors(layout: Layout, part: Layout) -> bool:
    """Whether `layout` has each tensor of a frozen part, with the same dtype and shape."""
    own = layout.by_name
    return all(t.name in own and own[t.name][:3] == t[:3] and not own[t.name].extra_state for t in part.tensors)


def split_on(model: Packed, part: FrozenPart) -> SplitModel | None:
    """`model` with `part` as its frozen part, or None if its tensors of those names differ from that in any byte."""
    if isinstance(model, SplitModel) and model.digest == part.digest:
        return model
    names = part.layout.offsets
    if not has_tensors(model.layout, part.layout) or not all(are_equal(model.view(n), part.view(n)) for n in names):
        return None
    return SplitModel(model.layout, packed_without(model, names), part)


def content_checksum(model: Packed) -> bytes:
    """A checksum of a model that does not depend on whether it is split. A frozen part is read for it only once."""
    checksums = _checksums(changing_part(model)) | (model.frozen.checksums if isinstance(model, SplitModel) else {})
    tensors = model.layout.tensors
    return xxhash.xxh3_128_digest(encode((tensors, [checksums[tensor.name] for tensor in tensors])))


def _checksums(model: Packed) -> dict[str, bytes]:
    data = model.data.data
    starts = model.layout.offsets
    bounds = [*starts.values(), model.layout.nbytes]  # `offsets` lists the tensors in the order of their bytes
    return {name: xxhash.xxh3_128_digest(data[bounds[at] : bounds[at + 1]]) for at, name in enumerate(starts)}


def _bytes_of(model: Packed, name: str) -> memoryview:
    return model.view(name).reshape(-1).view(np.uint8).data
