"""The values of `call`, as they cross between a workflow and the job's function: plain values, arrays and models."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np

from ..codec import pack_value, unpack_value
from ..errors import Error, ProtocolError
from ..tensors.arrays import Array, dtype_name, is_torch
from ..tensors.buffers import allocate_shared
from ..tensors.layout import Layout, Tensor, numpy_dtype
from ..tensors.model import Model, model_of, source_of
from ..tensors.packed import Packed, Source, Weights
from ..tensors.plain import Builder, Flattener

MAX_BODY = 2**30  # bytes of a value, without its arrays and models


class Counted(NamedTuple):
    """What `Executor._call` may return: a result, and how many examples it is made from, if that is known."""

    value: object
    examples: int | None


class PackedValue(NamedTuple):
    """A snapshot of a value. Its arrays and models are beside its body, so that they travel as a task's model does."""

    body: bytes
    arrays: Packed | None = None
    """All arrays that are in no `Model`. They are attached first, since a lent file is for the first large model."""
    models: tuple[Source, ...] = ()

    @property
    def bulk(self) -> tuple[Source, ...]:
        return self.models if self.arrays is None else (self.arrays, *self.models)

    @property
    def nbytes(self) -> int:
        return len(self.body) + sum(part.layout.nbytes for part in self.bulk)


NONE = PackedValue(pack_value(None))


@dataclass
class _ModelFlattener(Flattener):
    """The encoder of plain values, extended by models. It collects those that it meets."""

    models: list[Source] = field(default_factory=list)

    def flatten_other(self, value: Any, path: str) -> Any:
        if not isinstance(value, Model):
            return super().flatten_other(value, path)
        self.models.append(source_of(value))
        return ["model", len(self.models) - 1]


@dataclass
class _ModelBuilder(Builder):
    """The decoder of plain values, which puts `models` in their places."""

    models: Sequence[object] = ()

    def build_other(self, node: Any) -> Any:
        match node:
            case ["model", int(index)]:
                return self.models[index]
        return super().build_other(node)


def pack_call_value(value: object, name: str, store: Callable[[Layout, Weights], Packed]) -> PackedValue:
    """Take a snapshot of `value`, which errors call `name`. `store` copies its arrays; its models are not copied."""
    flattener = _ModelFlattener(name)
    try:
        body = pack_value(flattener.flatten(value, name))
    except UnicodeEncodeError:
        raise Error(f"{name} holds text that is not valid Unicode") from None
    if len(body) > MAX_BODY:
        raise Error(f"{name} has more than {MAX_BODY >> 30} GiB outside its arrays. Put large data into NumPy arrays")
    arrays = {key: _contiguous(array) for key, array in flattener.arrays.items()}
    tensors = [Tensor(key, dtype_name(array.dtype), array.shape, non_finite=True) for key, array in arrays.items()]
    return PackedValue(body, store(Layout(tensors), arrays) if arrays else None, tuple(flattener.models))


def _contiguous(array: Array) -> Array:
    """The array in C's order and this machine's byte order, as a lent file takes it. Most arrays are not copied."""
    return np.asarray(array, numpy_dtype(dtype_name(array.dtype)), order="C")


def copy_for_executor(layout: Layout, arrays: Weights) -> Packed:
    """Copy arrays into memory that the executor's process can read where it is."""
    data = allocate_shared(layout.nbytes)
    for name, view in layout.views(data).items():
        view[...] = arrays[name]
    return Packed(layout, data)


def tensor_names(value: object) -> Iterator[str]:
    """The names under which a value that could be packed holds arrays, in its dicts and its models."""
    if isinstance(value, Model):
        yield from source_of(value).layout.by_name
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if isinstance(key, str) and (isinstance(item, np.ndarray) or is_torch(item)):
                yield key
            yield from tensor_names(item)
    elif isinstance(value, list | tuple | deque):
        for item in value:
            yield from tensor_names(item)


def value_for_function(value: PackedValue) -> Any:
    """A copy for the job's code, with a dict of arrays for each model. The models must have been fetched."""
    return _build(value, [cast(Packed, model).copy() for model in value.models])


def value_for_workflow(value: PackedValue) -> Any:
    """A copy of what the job's code has returned. Its models stay where they are."""
    return _build(value, [model_of(model) for model in value.models])


def _build(value: PackedValue, models: Sequence[object]) -> Any:
    arrays = {} if value.arrays is None else value.arrays.copy()
    try:
        return _ModelBuilder(arrays, needs_torch=False, models=models).build(unpack_value(value.body))
    except (ValueError, TypeError, LookupError, OverflowError):
        raise ProtocolError("the executor's process sent a malformed value") from None
