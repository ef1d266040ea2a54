"""The guard that keeps a secure job's workflow from handing on what training, evaluation or a call gave at this site.

It is there for mistakes. A workflow runs beside the gate, and numbers that it computes from a result cannot be told
from any others.
"""

import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from ..errors import Error
from ..tensors.arrays import Array, is_torch
from ..tensors.model import Model, model_of, source_of
from ..tensors.packed import Source, Weights
from ..workflow.records import Score, Update

_REMEDY = "Give updates to aggregate_in_shards, scores to sum_scores, and other figures to sum"


class _OwnModel(Model):
    """A model that this site has trained or made. It notes each copy that it gives out, so that those are known too."""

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


class _OwnDict(dict[Any, Any]):
    """A dict in the result of a call. A plain one cannot be referred to weakly, so its type is its mark."""


class _OwnDefaultDict(defaultdict[Any, Any]):
    """A defaultdict in the result of a call."""


class _OwnList(list[Any]):
    """A list in the result of a call."""


class _OwnTuple(tuple[Any, ...]):
    """A tuple in the result of a call."""


class OwnResults:
    """The results of this site's tasks that a workflow has been given in one view."""

    def __init__(self, *, guards: bool) -> None:
        """Only that of a secure job `guards` them."""
        self._guards = guards
        self._copies: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        self._from_calls: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._sources: weakref.WeakSet[Source] = weakref.WeakSet()

    def model_of(self, trained: Source) -> Model:
        """The handle for a model that this site has trained, by which `refuse_in` knows it."""
        if not self._guards:
            return model_of(trained)
        self._sources.add(trained)
        return _OwnModel(trained, self._copies)

    def has_made(self, model: Source) -> bool:
        """Whether `model_of` has been given this model."""
        return model in self._sources

    def result_of_call(self, value: Any) -> Any:
        """An equal value, whose containers, arrays and models `refuse_in` knows. A single number or text it cannot."""
        if not self._guards:
            return value
        if isinstance(value, Model):
            return self.model_of(source_of(value))
        if type(value) in (list, tuple):
            return (_OwnList if type(value) is list else _OwnTuple)(map(self.result_of_call, value))
        if isinstance(value, MutableMapping):
            for key, item in value.items():
                value[key] = self.result_of_call(item)
            if type(value) is dict:
                return _OwnDict(value)
            if isinstance(value, defaultdict):
                return _OwnDefaultDict(value.default_factory, value)
        if isinstance(value, Mapping | set | frozenset | deque | np.ndarray) or is_torch(value):
            known = _owner_of(value) if isinstance(value, np.ndarray) else value
            self._from_calls[id(known)] = known
        return value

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
        is_marked = isinstance(item, _OwnDict | _OwnDefaultDict | _OwnList | _OwnTuple)
        if is_marked or id(_owner_of(item) if isinstance(item, np.ndarray) else item) in self._from_calls:
            return "what a function has returned to `call`"
        return None


def _items_of(value: object) -> Iterator[object]:
    """A nest of containers, and all that is in it. It does not recurse, so no value can exhaust the stack."""
    waiting = [value]
    opened: set[int] = set()
    while waiting:
        item = waiting.pop()
        yield item
        if isinstance(item, Mapping | list | tuple | set | frozenset | deque) and id(item) not in opened:
            opened.add(id(item))
            waiting += item.values() if isinstance(item, Mapping) else item


def _owner_of(array: Array) -> Array:
    """The array whose memory this one shows."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
