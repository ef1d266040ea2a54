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
ITEM_SIZES = {
    **dict.fromkeys(("float64", "int64", "uint64"), 8),
    **dict.fromkeys(("float32", "int32", "uint32"), 4),
    **dict.fromkeys(("float16", "bfloat16", "int16", "uint16"), 2),
    **dict.fromkeys(("int8", "uint8", "bool"), 1),
}


class TensorError(Error):
    """Weights that cannot be used. The text names the tensor."""


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: Annotated[tuple[Annotated[int, Meta(ge=0)], ...], Meta(max_length=32)]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


class Range(NamedTuple):
    """Bytes of one dtype. They may span many small tensors, or be a part of a large one."""

    offset: int
    length: int
    dtype: str


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # slow to import, and few models need it

        return cast("np.dtype[Any]", np.dtype(ml_dtypes.bfloat16))
    dtype: np.dtype[Any] = np.dtype(name)
    return dtype


def is_float(dtype: str) -> bool:
    return "float" in dtype  # bfloat16 is no np.floating


class Layout:
    """Tensors of one dtype lie together, widest first, so that all are aligned with no padding between them."""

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
            for tensor in sorted(group):
                self.offsets[tensor.name] = self.nbytes
                self.nbytes += tensor.nbytes
            self._runs.append(Range(start, self.nbytes - start, dtype))
        if len(self.offsets) < len(self.tensors):
            raise TensorError("two tensors have the same name")
        if "__metadata__" in self.offsets:
            raise TensorError("a tensor cannot be named '__metadata__', which safetensors files reserve")

    def ranges(self, size: int) -> Iterator[Range]:
        """All bytes, in order, in ranges of at most `size`, a multiple of 8."""
        for start, length, dtype in self._runs:
            for offset in range(start, start + length, size):
                yield Range(offset, min(size, start + length - offset), dtype)

    def views(self, data: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        dtypes, offsets = {run.dtype: numpy_dtype(run.dtype) for run in self._runs}, self.offsets
        return {name: np.ndarray(shape, dtypes[dtype], data, offsets[name]) for name, dtype, shape in self.tensors}

    def name_at(self, offset: int) -> str:
        return next(t.name for t in self.tensors if 0 <= offset - self.offsets[t.name] < t.nbytes)

    def difference(self, other: "Layout") -> str | None:
        """The first way in which `other` departs from this layout. The order of names does not count."""
        if other is self or other.tensors == self.tensors:
            return None
        theirs = {tensor.name: tensor for tensor in other.tensors}
        for name, dtype, shape in self.tensors:
            found = theirs.pop(name, None)
            if found is None:
                return f"tensor {name!r} is missing"
            if found.shape != shape:
                return f"tensor {name!r} has shape {found.shape}, not {shape}"
            if found.dtype != dtype:
                return f"tensor {name!r} has dtype {found.dtype}, not {dtype}"
        return f"tensor {next(iter(theirs))!r} is not in the model" if theirs else None


@functools.lru_cache(4)
def layout_of(tensors: tuple[Tensor, ...]) -> Layout:
    """Round after round, messages describe the same model."""
    return Layout(tensors)
