"""The frozen parts that a site has in memory, so that it fetches, copies and hashes each of them only once."""

import asyncio
import weakref
from collections.abc import Collection

from ..average import Offload
from ..buffers import Bytes, allocate_shared
from ..layout import Layout, Tensor, TensorError, layout_of
from ..packed import Packed, Source
from .selection import copy_tensors
from .split_model import (
    MIN_FROZEN,
    FrozenPart,
    Split,
    SplitModel,
    SplitSource,
    checked_part,
    frozen_digest,
    frozen_layout,
    has_tensors,
    split_on,
)


class KnownParts:
    """The frozen parts of one job process, by digest. On the backends `pool` and `ray` all sites share one.

    It keeps the part that was used last, since a workflow may drop one round's model before it has the next. Any other
    part stays only as long as a model refers to it.
    """

    def __init__(self, offload: Offload) -> None:
        self._offload = offload
        self._latest: FrozenPart | None = None
        self._by_digest: weakref.WeakValueDictionary[bytes, FrozenPart] = weakref.WeakValueDictionary()
        self._models: weakref.WeakKeyDictionary[Packed, FrozenPart | None] = weakref.WeakKeyDictionary()
        """The large models that are here, each with the part that was last cut from it."""
        self._turns: weakref.WeakValueDictionary[tuple[Tensor, ...], asyncio.Lock] = weakref.WeakValueDictionary()

    def digests(self) -> set[bytes]:
        return set(self._by_digest)

    def note_model(self, model: Packed) -> None:
        """Remember that `model` is here, so that a part which it holds is cut from it, and not fetched."""
        if model.layout.nbytes > MIN_FROZEN:
            self._models.setdefault(model, None)

    def received(self, model: Source) -> Source:
        """Return a peer's model such that its frozen part is fetched only if this site has no other way to it."""
        if not isinstance(model, SplitSource) or isinstance(model.frozen, FrozenPart | _OfferedPart):
            return model
        frozen = self._find(model.digest, model.frozen.layout) or _OfferedPart(self, model.frozen, model.digest)
        return SplitSource(model.layout, model.changing, frozen, model.digest)

    async def from_file(self, model: Packed) -> Packed:
        """Return a stored model with its frozen part in memory, where the executor's process can read it."""
        if not isinstance(model, SplitModel):
            return model
        stored = model.frozen
        async with self._turn(stored.layout):
            part = self._find(stored.digest, stored.layout) or self._add(await self._offload(_in_memory, stored))
        part.files.update(stored.files)
        return SplitModel(model.layout, model.changing, part)

    async def split_if_known(self, model: Packed) -> Packed:
        """Split a whole model that holds the latest frozen part, as one that a workflow has made from a dict may."""
        part = self._latest
        if part is None or isinstance(model, Split) or not has_tensors(model.layout, part.layout):
            return model
        split: SplitModel | None = await self._offload(split_on, model, part)
        return split or model

    async def complete(self, changed: Source, base: Packed) -> Source:
        """Make a whole update of the tensors that training has returned. Any that it lacks are as `base` has them."""
        if len(changed.layout.tensors) == len(base.layout.tensors):
            return changed
        part = await self.cut(base, base.layout.offsets.keys() - changed.layout.offsets.keys())
        own = changed.layout.by_name
        constants = part.non_finite_names
        layout = layout_of(
            tuple(
                own.get(t.name) or t._replace(unchanged=True, non_finite=t.non_finite or t.name in constants)
                for t in base.layout.tensors
            )
        )
        if isinstance(changed, Packed):
            return SplitModel(layout, changed, part)
        return SplitSource(layout, changed, part, part.digest)

    async def get(self, digest: bytes, offered: Source) -> FrozenPart:
        """Return a part: the one that is here, or one that is cut from a model that is here, or else the peer's."""
        layout = offered.layout
        async with self._turn(layout):
            if part := self._find(digest, layout):
                return part
            for model in [model for model in self._models if has_tensors(model.layout, layout)]:
                if await self._offload(frozen_digest, model, layout) == digest:
                    return await self._copy_from(model, layout, digest)
            return self._add(await self._offload(checked_part, await offered.load(), digest))

    async def cut(self, model: Packed, names: Collection[str]) -> FrozenPart:
        """Return the tensors of `model` with these names, as a frozen part."""
        layout = frozen_layout(model.layout, names)
        if isinstance(model, SplitModel) and model.frozen.layout.tensors == layout.tensors:
            return self._add(model.frozen)
        async with self._turn(layout):
            earlier = self._models.get(model)
            if earlier is not None and earlier.layout.tensors == layout.tensors:
                return self._add(earlier)
            digest = await self._offload(frozen_digest, model, layout)
            return self._find(digest, layout) or await self._copy_from(model, layout, digest)

    async def _copy_from(self, model: Packed, layout: Layout, digest: bytes) -> FrozenPart:
        part = FrozenPart(layout, await self._offload(copy_tensors, model, layout), digest)
        self._models[model] = part
        return self._add(part)

    def _find(self, digest: bytes, layout: Layout) -> FrozenPart | None:
        part = self._by_digest.get(digest)
        if part is None:
            return None
        if part.layout.tensors != layout.tensors:
            raise TensorError("a model describes its frozen tensors otherwise than their digest does")
        return self._add(part)

    def _add(self, part: FrozenPart) -> FrozenPart:
        self._latest = self._by_digest.setdefault(part.digest, part)
        return self._latest

    def _turn(self, layout: Layout) -> asyncio.Lock:
        """The lock under which a part is made, so that tasks which need it at the same time make it once."""
        return self._turns.setdefault(layout.tensors, asyncio.Lock())


class _OfferedPart:
    """A frozen part that a peer offers, and that was not here when its message was opened."""

    def __init__(self, known: KnownParts, offered: Source, digest: bytes) -> None:
        self.layout = offered.layout
        self._known = known
        self._offered = offered
        self._digest = digest

    async def read(self, offset: int, length: int) -> Bytes:
        return await self._offered.read(offset, length)

    async def load(self) -> Packed:
        return await self._known.get(self._digest, self._offered)


def _in_memory(stored: FrozenPart) -> FrozenPart:
    data = allocate_shared(stored.layout.nbytes)
    data[...] = stored.data
    return FrozenPart(stored.layout, data, stored.digest)
