"""What a site puts into a round's small sum. Nothing else is told of its update, not even a description."""

import math
from collections.abc import Collection, Sequence
from enum import IntEnum
from typing import NamedTuple, TypeAlias

import numpy as np
from blake3 import blake3

from ...codec import encode
from ..arrays import Array, are_equal
from ..average import Floats, clipping_scales, finite_floats
from ..entries import is_known_buffer, mark_buffers
from ..frozen.split_model import SplitModel
from ..layout import Layout, Tensor, TensorError, is_float
from ..packed import Packed, non_finite_error
from .blocks import BLOCK_NUMBERS, TensorBlock, blocks_of, has_negative
from .codes import whole_change
from .extra_numbers import change_of_numbers

Figures: TypeAlias = dict[str, Array]
"""One site's input to the small sum, or the totals.

weight     the site's weight
sites      1 if it has any weight
uncounted  1 if it gave no number of examples
peaks      for each block, the weight times the largest change
votes      for each tensor, a 1 for each `TensorVote` that is true of it
extra      the weight times the vectors of the tensors that are extra state
"""

_FRACTION = 128  # bits after the point that the exact sum keeps
_LARGEST_TOTAL = 2.0**127


class TensorVote(IntEnum):
    """What a site can say of a tensor in its update. The sum counts the sites that do."""

    OMITTED = 0
    BUFFER = 1
    NON_FINITE = 2
    UNTIED = 3
    OTHER_DTYPE = 4
    FLOAT64 = 5
    TURNED_NEGATIVE = 6
    """It has a number below zero in a block that had none."""


class Clipping(NamedTuple):
    """What a site needs to hold its own change to `clip_norm`."""

    clip_norm: float | None
    squares: list[tuple[str, float]]
    """For each block of floats that has changed, its tensor and the squared length of the change."""

    def factors(self, tensors: Sequence[Tensor]) -> dict[str, float]:
        """What each tensor's change is multiplied by, where that is not 1. `tensors` say which are buffers or tied.

        The sites' votes can only make more tensors count than a site's own update does, and so only lower the factors.
        """
        if self.clip_norm is None:
            return {}
        clipped = {tensor.name: tensor for tensor in tensors if is_float(tensor.dtype) and not tensor.buffer}
        counted = [square for name, square in self.squares if name in clipped and not clipped[name].tied_to]
        scale = float(clipping_scales([counted], self.clip_norm)[0])
        return dict.fromkeys(clipped, scale) if scale < 1 else {}


class MeasuredUpdate(NamedTuple):
    """What one reading of an update has found, which is all that its integers depend on besides the totals."""

    figures: Figures
    key: bytes
    """The key of its random rounding. As a hash of the update, it is the same in every run, and unknown to others."""
    clipping: Clipping


def no_figures(model: Layout) -> Figures:
    """The figures of a site that has no update, or no weight."""
    return {
        "weight": np.zeros(()),
        "sites": np.zeros((), np.int64),
        "uncounted": np.zeros((), np.int64),
        "peaks": np.zeros(len(blocks_of(model))),
        "votes": np.zeros((len(model.tensors), len(TensorVote)), np.int64),
        "extra": _extra_changes(model, model),
    }


@np.errstate(all="ignore")  # what overflows is refused by name
def measure(
    site: str,
    update: Packed,
    base: Packed,
    *,
    weight: float,
    counted: bool,
    omitted: Collection[str],
    clip_norm: float | None,
    sites: int,
) -> MeasuredUpdate:
    """Read an update's change from `base`. Raises a TensorError if it cannot be summed over so many `sites`."""
    if difference := base.layout.difference(update.layout):
        raise TensorError(difference)
    known = base.layout.by_name
    tensors = mark_buffers(update.layout.tensors, lambda name: known[name].buffer or is_known_buffer(name))
    reading = _Reading(site, update, base, with_squares=clip_norm is not None)
    blocks = blocks_of(base.layout)
    peaks = np.array([reading.peak(block) for block in blocks], np.float64)
    changed = peaks > 0

    clipping = Clipping(clip_norm, reading.squares)
    clipped_by = clipping.factors(tensors)
    # A number that was not finite has no change to clip, so its tensor's peaks stay as they are.
    peaks *= [weight * (1 if b.name in reading.non_finite else clipped_by.get(b.name, 1)) for b in blocks]
    if (too_large := ~(peaks * sites < _LARGEST_TOTAL)).any():
        name = blocks[too_large.argmax()].name
        raise TensorError(f"the change of tensor {name!r}, times the site's weight, is 2^127 / {sites} or more")
    # The exact sum would round a tiny peak to the nearest, and a bound must not be too small.
    peaks = np.ldexp(np.maximum(np.ceil(np.ldexp(peaks, _FRACTION)), changed), -_FRACTION)

    left_out = set(omitted)
    votes = [_votes(t, update.layout.by_name[t.name], t.name in left_out, reading) for t in base.layout.tensors]
    figures: Figures = {
        "weight": np.array(float(weight)),
        "sites": np.array(1, np.int64),
        "uncounted": np.array(not counted, np.int64),
        "peaks": peaks,
        "votes": np.array(votes, np.int64).reshape(-1, len(TensorVote)),
        "extra": weight * _extra_changes(base.layout, update.layout),
    }
    return MeasuredUpdate(figures, reading.hash.digest(), clipping)


class _Reading:
    """One pass over the blocks of an update, and what it has found so far."""

    def __init__(self, site: str, update: Packed, base: Packed, *, with_squares: bool) -> None:
        self._update = update
        self._base = base
        self._with_squares = with_squares
        self._frozen: Collection[str] = ()
        if isinstance(update, SplitModel) and isinstance(base, SplitModel) and update.digest == base.digest:
            self._frozen = base.frozen.layout.offsets
        self._scratch = np.empty(BLOCK_NUMBERS)
        self.hash = blake3(encode(site), derive_key_context="ccwf/1 rounding")
        self.squares: list[tuple[str, float]] = []
        self.turned_negative: set[str] = set()
        self.non_finite: set[str] = set()

    def peak(self, block: TensorBlock) -> float:
        """The size of the block's largest change."""
        name = block.name
        if name in self._frozen:
            return 0
        new = block.of(self._update)
        old = block.of(self._base)
        if not is_float(self._base.layout.by_name[name].dtype):
            return 0 if are_equal(new, old) else self._whole_peak(new, old)
        change = self._scratch[: block.size]
        change[...] = new
        change -= old
        peak = max(float(change.max()), -float(change.min()))
        if not math.isfinite(peak):
            peak = self._peak_beside_constants(name, new, old, change)
        if peak:
            if not has_negative(old) and has_negative(new):
                self.turned_negative.add(name)
            self.hash.update(new.view(np.uint8).data)
            if self._with_squares:
                self.squares.append((name, float(np.square(change, out=change).sum())))
        return peak

    def _whole_peak(self, new: Array, old: Array) -> float:
        """As `peak`, for integers that have changed. The upper part of a 64-bit change has a fixed scale."""
        self.hash.update(new.view(np.uint8).data)
        return max(float(np.abs(whole_change(new, old)[0]).max()), math.ulp(0))

    def _peak_beside_constants(self, name: str, new: Array, old: Array, change: Floats) -> float:
        """As `peak`, where the model has infinity or NaN. Sets `change` to 0 at those numbers."""
        was_finite = np.isfinite(old)
        is_finite = np.isfinite(new)
        if (lost := was_finite & ~is_finite).any():
            raise non_finite_error(name, new[lost][0])
        self.non_finite.add(name)
        change[~was_finite] = 0
        peak = float(np.abs(finite_floats(new) - finite_floats(old)).max())
        return max(peak, math.ulp(0)) if (is_finite & ~was_finite).any() else peak  # one that became 0 travels too


def _votes(before: Tensor, after: Tensor, omitted: bool, reading: _Reading) -> list[bool]:
    votes = {
        TensorVote.OMITTED: omitted,
        TensorVote.BUFFER: after.buffer,
        TensorVote.NON_FINITE: after.non_finite or after.name in reading.non_finite,
        TensorVote.UNTIED: after.tied_to != before.tied_to,
        TensorVote.OTHER_DTYPE: after.dtype != before.dtype,
        TensorVote.FLOAT64: after.dtype == "float64",
        TensorVote.TURNED_NEGATIVE: after.name in reading.turned_negative,
    }
    return [votes[vote] for vote in TensorVote]


def _extra_changes(before: Layout, after: Layout) -> Floats:
    vectors = [change_of_numbers(t, after.by_name[t.name]) for t in before.tensors if t.extra_state]
    return np.concatenate([np.zeros(0), *vectors])
