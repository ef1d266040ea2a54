"""The guard that keeps a secure job's workflow from handing on what training or evaluation gave at this site.

It is there for mistakes. A workflow runs beside the gate, and numbers that it computes from a result cannot be told
from any others.
"""

import weakref
from collections.abc import Iterator, Mapping

import numpy as np

from ..errors import Error
from ..tensors.arrays import Array
from ..tensors.model import Model, model_of
from ..tensors.packed import Source, Weights
from ..workflow.records import Score, Update

_REMEDY = "Give updates to aggregate_in_shards, scores to sum_scores, and other figures to sum"


class _OwnModel(Model):
    """A model that this site has trained. It notes each copy that it gives out, so that those are known too."""

    __slots__ = ("_copies",)

    def __init__(self, source: Source, copies: "weakref.WeakValueDictionary[int, Array]") -> None:
        self._source = source
        self._is_best = False
        self._copies = copies

    async def weights(self) -> Weights:
        weights = await super().weights()
        for array in map(_owner_of, weights.values()):
            self._copies[id(array)] = array
        return weights


class OwnResults:
    """The results of this site's tasks that a workflow has been given in one view."""

    def __init__(self, *, guards: bool) -> None:
        """Only that of a secure job `guards` them."""
        self._guards = guards
        self._copies: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

    def model_of(self, trained: Source) -> Model:
        """The handle for a model that this site has trained, by which `refuse_in` knows it."""
        return _OwnModel(trained, self._copies) if self._guards else model_of(trained)

    def refuse_in(self, value: object, name: str) -> None:
        """Raise an Error if the value, which is about to leave the site, holds one of the results at any depth."""
        for item in _items_of(value) if self._guards else ():
            if kind := self._kind_of(item):
                raise Error(f"{name} holds {kind}, which a secure job keeps at its site. {_REMEDY}")

    def _kind_of(self, item: object) -> str | None:
        if isinstance(item, Update):
            return "an update"
        if isinstance(item, Score):
            return "a score"
        if isinstance(item, _OwnModel):
            return "a model that this site has trained"
        if isinstance(item, np.ndarray) and id(_owner_of(item)) in self._copies:
            return "weights that this site has trained"
        return None


def _items_of(value: object) -> Iterator[object]:
    """All that is in a nest of containers. It does not recurse, so that no value can exhaust the stack."""
    waiting = [value]
    opened: set[int] = set()
    while waiting:
        item = waiting.pop()
        if not isinstance(item, Mapping | list | tuple | set | frozenset):
            yield item
        elif id(item) not in opened:
            opened.add(id(item))
            waiting += item.values() if isinstance(item, Mapping) else item


def _owner_of(array: Array) -> Array:
    """The array whose memory this one shows."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
