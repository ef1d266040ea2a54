"""Where each tensor of a model lies in one flat run of bytes."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple, cast

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from ..errors import Error

MAX_TENSORS = 100_000
MAX_DIMENSIONS = 32
MAX_EXTRA_STATE = 4 * 2**20  # bytes, of all of a model's together
ITEM_SIZES = {
    **dict.fromkeys(("float64", "int64", "uint64"), 8),
    **dict.fromkeys(("float32", "int32", "uint32"), 4),
    **dict.fromkeys(("float16", "bfloat16", "int16", "uint16"), 2),
    **dict.fromkeys(("int8", "uint8", "bool"), 1),
}
HALF_PRECISION = ("float16", "bfloat16")


class TensorError(Error):
    """Weights that cannot be used. The text names the tensor."""


class Tensor(NamedTuple):
    """All that is known of one tensor of a model, besides its numbers."""

    name: str
    dtype: str
    shape: Annotated[tuple[Annotated[int, Meta(ge=0)], ...], Meta(max_length=MAX_DIMENSIONS)]
    tied_to: str = ""
    """The first tensor that was the same memory as this one. Each has bytes of its own, and they stay equal."""
    loose_tie: bool = False
    """Whether the tie is between NumPy arrays. Those may share memory by chance, so training may part the two."""
    buffer: bool = False
    """Whether the tensor gets the plain weighted mean under every strategy, as BatchNorm's statistics must."""
    non_finite: bool = False
    """Whether the first model had an infinity or NaN in it, as a mask does."""
    unchanged: bool = False
    """In an update: whether training left the tensor as it was."""
    extra_state: bytes | None = None
    """What stands in the state dict in place of this tensor, which is empty. See `extra_state.py`."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


class Range(NamedTuple):
    """Consecutive bytes of one dtype. They may span many small tensors, or be a part of a large one."""

    offset: int
    length: int
    dtype: str


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # slow to import, and few models need it

        return cast("np.dtype[Any]", np.dtype(ml_dtypes.bfloat16))
    dtype: np.dtype[Any] = np.dtype(name)
    return dtype


def is_float(dtype: str) -> bool:
    return "float" in dtype  # bfloat16 is no np.floating


def wider(*dtypes: str) -> str:
    """The narrowest dtype that holds all of `dtypes`, which are floats, or else all the same."""
    if len(set(dtypes)) == 1:
        return dtypes[0]
    return "float64" if "float64" in dtypes else "float32"


class Layout:
    """The place of each of a model's tensors in its buffer.

    Tensors of one dtype lie together, widest dtype first, so that all are aligned with no padding between them.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = tuple(tensors)
        if len(self.tensors) > MAX_TENSORS:
            raise TensorError(f"a model holds at most {MAX_TENSORS:,} tensors, not {len(self.tensors):,}")
        by_dtype: dict[str, list[Tensor]] = {dtype: [] for dtype in ITEM_SIZES}
        for tensor in self.tensors:
            if tensor.dtype not in by_dtype:
                raise TensorError(f"tensor {tensor.name!r} has dtype {tensor.dtype}; use one of {', '.join(by_dtype)}")
            by_dtype[tensor.dtype].append(tensor)
        self.offsets: dict[str, int] = {}
        self.nbytes = 0
        self._runs: list[Range] = []
        for dtype, group in ((dtype, group) for dtype, group in by_dtype.items() if group):
            start = self.nbytes
            for tensor in sorted(group, key=lambda tensor: tensor.name):
                self.offsets[tensor.name] = self.nbytes
                self.nbytes += tensor.nbytes
            self._runs.append(Range(start, self.nbytes - start, dtype))
        if len(self.offsets) < len(self.tensors):
            raise TensorError("two tensors have the same name")
        if "__metadata__" in self.offsets:
            raise TensorError("a tensor cannot be named '__metadata__', which safetensors files reserve")
        _check_ties(self.tensors)
        _check_extra_state(self.tensors)

    def ranges(self, size: int) -> Iterator[Range]:
        """All bytes, in order, in ranges of at most `size`, a multiple of 8."""
        for start, length, dtype in self._runs:
            for offset in range(start, start + length, size):
                yield Range(offset, min(size, start + length - offset), dtype)

    def views(self, data: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        dtypes = {run.dtype: numpy_dtype(run.dtype) for run in self._runs}
        return {t.name: np.ndarray(t.shape, dtypes[t.dtype], data, self.offsets[t.name]) for t in self.tensors}

    def view(self, data: NDArray[np.uint8], name: str) -> NDArray[Any]:
        tensor = self.by_name[name]
        return np.ndarray(tensor.shape, numpy_dtype(tensor.dtype), data, self.offsets[name])

    @functools.cached_property
    def by_name(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self.tensors}

    @functools.cached_property
    def ties(self) -> list[list[str]]:
        """The groups of names that stand for the same tensor."""
        ties: dict[str, list[str]] = {}
        for tensor in self.tensors:
            if tensor.tied_to:
                ties.setdefault(tensor.tied_to, [tensor.tied_to]).append(tensor.name)
        return list(ties.values())

    @functools.cached_property
    def first_bytes(self) -> NDArray[np.intp]:
        """For each tensor a row of 8 offsets: those of its first bytes. An empty tensor's lie outside it."""
        starts = np.array([self.offsets[tensor.name] for tensor in self.tensors], np.intp)
        ends = starts + np.array([tensor.nbytes for tensor in self.tensors], np.intp)
        return np.asarray(np.minimum(starts[:, None] + np.arange(8), ends[:, None] - 1))

    def same_bytes(self, other: "Layout") -> bool:
        """Whether `other`, which has no `difference`, also has each tensor in the same place and dtype."""
        return other is self or (other._runs, other.offsets) == (self._runs, self.offsets)

    def name_at(self, offset: int) -> str:
        return next(t.name for t in self.tensors if 0 <= offset - self.offsets[t.name] < t.nbytes)

    def difference(self, other: "Layout") -> str | None:
        """The first way in which `other` departs from this layout. The order, and a float's width, do not count."""
        if other is self or other.tensors == self.tensors:
            return None
        theirs = {tensor.name: tensor for tensor in other.tensors}
        for name, dtype, shape, *_, extra_state in self.tensors:
            found = theirs.pop(name, None)
            if found is None:
                return f"tensor {name!r} is missing"
            if found.shape != shape:
                return f"tensor {name!r} has shape {found.shape}, not {shape}"
            if bool(found.extra_state) != bool(extra_state):
                return f"tensor {name!r} is an array in one model, and another kind of value in the other"
            if found.dtype != dtype and not (is_float(found.dtype) and is_float(dtype)):
                return f"tensor {name!r} has dtype {found.dtype}, not {dtype}"
        return f"tensor {next(iter(theirs))!r} is not in the model" if theirs else None


def _check_ties(tensors: tuple[Tensor, ...]) -> None:
    if tied := [tensor for tensor in tensors if tensor.tied_to]:
        firsts = {tensor.name: (tensor.dtype, tensor.shape) for tensor in tensors if not tensor.tied_to}
        for tensor in tied:
            if firsts.get(tensor.tied_to) != (tensor.dtype, tensor.shape):
                raise TensorError(f"tensor {tensor.name!r} cannot be tied to {tensor.tied_to!r}")


def _check_extra_state(tensors: tuple[Tensor, ...]) -> None:
    sizes = {tensor.name: len(tensor.extra_state) for tensor in tensors if tensor.extra_state}
    if sum(sizes.values()) > MAX_EXTRA_STATE:
        limit = f"a model's extra state holds at most {MAX_EXTRA_STATE >> 20} MiB"
        raise TensorError(f"{limit}. Keep what is large in {max(sizes, key=sizes.__getitem__)!r} as a buffer")


@functools.lru_cache(16)
def layout_of(tensors: tuple[Tensor, ...]) -> Layout:
    """Return the layout of these tensors. It is cached, since messages describe the same model round after round."""
    return Layout(tensors)
