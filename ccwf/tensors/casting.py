"""Storing what training returned in a tensor of another dtype, without losing the training."""

import numpy as np

from .arrays import PIECE, Array, dtype_name
from .layout import TensorError, is_float

MAX_LOSS = 0.25  # the share of a tensor's change that rounding to its dtype may lose
NOISE = 1e-13  # a change below this share of a tensor's values is float64's own rounding


def rounding_loses_training(before: Array, given: Array, difference: bool) -> bool:
    """Whether rounding the new values to the dtype of `before` would lose over `MAX_LOSS` of their change."""
    before = before.reshape(-1)
    given = given.reshape(-1)
    change = loss = size = 0.0
    for at in range(0, before.size, PIECE):
        old = before[at : at + PIECE].astype(np.float64)
        new = given[at : at + PIECE].astype(np.float64)
        if difference:
            new += old
        rounded = new.astype(before.dtype).astype(np.float64)
        counted = np.isfinite(old) & np.isfinite(rounded) & (new != old)
        change += float(np.abs(new - old).sum(where=counted))
        loss += float(np.abs(new - rounded).sum(where=counted))
        size += float(np.abs(old).sum(where=counted))
    return loss > MAX_LOSS * change and change > NOISE * size


def store_whole_numbers(name: str, given: Array, before: Array | None, view: Array) -> None:
    """Put `given`, plus `before` if there is one, into an integer or boolean tensor, exactly or not at all.

    Only BatchNorm's count of batches is rounded: it is never trained, and code that scales a state dict scales it too.
    """
    if is_float(dtype_name(given.dtype)):
        given = given.astype(np.float64)
        if not np.isfinite(given).all():
            raise TensorError(f"tensor {name!r} holds NaN or infinity")
        if name.endswith("num_batches_tracked"):
            given = np.rint(given)
        elif (given != np.rint(given)).any():
            remedy = "If it is trained, give it a floating-point dtype in the first model; if not, round it"
            raise TensorError(f"tensor {name!r} holds a fraction, but is {view.dtype.name} in the model. {remedy}")
    # Integer arithmetic wraps around, and so gives the exact result wherever an estimate in float64 says that it fits.
    estimate = given.astype(np.float64) + (0 if before is None else before.astype(np.float64))
    whole = np.where(given < 0, given.astype(np.int64).astype(np.uint64), given.astype(np.uint64))
    if before is not None:
        whole += before.astype(np.uint64)
    view[...] = whole.astype(view.dtype)
    tolerance = 2**32 if view.itemsize == 8 else 0  # float64 is not exact for such numbers, and a wrap is 2**64
    if (np.abs(view.astype(np.float64) - estimate) > tolerance).any():
        raise TensorError(f"tensor {name!r} holds a value that does not fit {view.dtype.name}")
