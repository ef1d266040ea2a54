"""How the change of one block becomes integers, and how their sum over the sites becomes the mean.

Every integer is a site's number times a factor, rounded at random. A dishonest site can change the factors, through
the totals. With any other rounding it could choose them so that the sum shows one site, or how large the sites are.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from ...errors import Error
from ..arrays import Array
from ..average import Floats, finite_floats
from .blocks import BLOCK_NUMBERS

_NOISE_BITS = 32
_ZEROS = memoryview(bytes(BLOCK_NUMBERS * _NOISE_BITS // 8))
_AES_BLOCK = 16  # bytes
_SECOND_ROW = 2**32  # added to a block's number, so that a code's second row of integers has other random numbers
_LOWER_BITS = 48  # of a 64-bit integer's change, which float64 holds with bits to spare
_UPPER_STEP = 2.0**-46  # for the rest of that change, which is at most 2^16
_SHARE_STEP = 2.0**-61  # for a site's share of the total weight


def most_sites(bits: int) -> int:
    """The most sites whose changes integers of this width can sum. Half of their range is then left for rounding."""
    return 1 << (bits - 2)


def step_for(bound: float, bits: int, sites: int) -> float:
    """The unit of a block's integers, such that their sum cannot wrap, although each site may round up.

    The 2 steps that are spare cover float64's own rounding. At 64 bits that is larger, so a whole bit is spare.
    """
    if sites > most_sites(bits):
        raise Error(f"bits: {bits} allows at most {most_sites(bits):,} sites that train, not {sites:,}. Use more bits")
    return bound / min(2 ** (bits - 1) - 2 - sites, 2**62)


class RandomRounder:
    """One site's unbiased rounding: up with the probability of the fraction. It has the buffers for one block.

    Rounding to the nearest would lose every change of less than half a step, round after round.
    """

    def __init__(self, key: bytes) -> None:
        self._cipher = algorithms.AES(key)
        self._stream = np.empty(len(_ZEROS) + _AES_BLOCK, np.uint8)
        self._whole = np.empty(BLOCK_NUMBERS, "<i8")
        self.scratch = np.empty(BLOCK_NUMBERS)

    def round_into(self, out: Array, values: Floats, factor: float, number: int) -> None:
        """Set `out` to floor(values * factor + u), with the u of the block that has this number. Spoils `values`."""
        noise = self._noise(number, values.size)
        if out.itemsize == 8:
            out[...] = np.floor(values * factor + np.ldexp(noise, -_NOISE_BITS, dtype=np.float64))
            return
        # With 32 bits after the point, the floor is an integer's upper half.
        values *= math.ldexp(factor, _NOISE_BITS)
        whole = self._whole[: values.size]
        whole[...] = values
        whole += noise
        whole >>= _NOISE_BITS
        out[...] = whole

    def _noise(self, number: int, count: int) -> NDArray[np.uint32]:
        size = count * _NOISE_BITS // 8
        counter = (number << 64).to_bytes(_AES_BLOCK, "big")
        Cipher(self._cipher, modes.CTR(counter)).encryptor().update_into(_ZEROS[:size], self._stream.data)
        return self._stream[:size].view("<u4")


class BlockChange(NamedTuple):
    """One site's change in one block, and what it is multiplied by."""

    new: Array
    old: Array
    weight: float
    clipped_by: float
    number: int
    """The block's position in the model, which picks its random numbers."""


class RoundedCode(NamedTuple):
    """The code of ordinary floats: each weighted change as a multiple of `step`."""

    bits: int
    step: float
    total_weight: float

    def integers(self, numbers: int) -> int:
        return numbers

    def encode(self, out: Array, change: BlockChange, rounder: RandomRounder) -> None:
        values = rounder.scratch[: out.size]
        values[...] = change.new
        values -= change.old
        rounder.round_into(out, values, change.weight * change.clipped_by / self.step, change.number)

    def mean_change(self, sums: Array, out: Floats) -> None:
        out[...] = sums
        out *= self.step / self.total_weight


class PartlyFiniteCode(NamedTuple):
    """The code of floats among which the model has infinity or NaN. Such a number counts as 0 in a change.

    A site that leaves it so has no weight in its mean, so the weights are summed for each number too.
    """

    step: float
    total_weight: float
    bits: int = 64

    def integers(self, numbers: int) -> int:
        return 2 * numbers

    def encode(self, out: Array, change: BlockChange, rounder: RandomRounder) -> None:
        changes, shares = out.reshape(2, -1)
        values = finite_floats(change.new) - finite_floats(change.old)
        values[np.isfinite(change.old)] *= change.clipped_by
        rounder.round_into(changes, values, change.weight / self.step, change.number)
        counted = np.isfinite(change.new).astype(np.float64)
        share = change.weight / self.total_weight
        rounder.round_into(shares, counted, share / _SHARE_STEP, change.number + _SECOND_ROW)

    def mean_change(self, sums: Array, out: Floats) -> None:
        """Gives NaN for a number that no site has made finite."""
        changes, shares = sums.reshape(2, -1)
        out[...] = changes * (self.step / self.total_weight) / np.where(shares > 0, shares * _SHARE_STEP, np.nan)


class WholeCode(NamedTuple):
    """The code of integers and booleans, whose mean is exact: 62 bits hold it to far less than one.

    A change of 64 bits is too wide for that, so its upper part is summed apart. That is 0 for any counter.
    """

    step: float
    total_weight: float
    parts: int
    bits: int = 64

    def integers(self, numbers: int) -> int:
        return self.parts * numbers

    def encode(self, out: Array, change: BlockChange, rounder: RandomRounder) -> None:
        rows = out.reshape(self.parts, -1)
        lower, *upper = whole_change(change.new, change.old)
        rounder.round_into(rows[0], lower, change.weight / self.step, change.number)
        if upper:
            share = change.weight / self.total_weight
            rounder.round_into(rows[1], upper[0], share / _UPPER_STEP, change.number + _SECOND_ROW)

    def mean(self, sums: Array, old: Array) -> Array:
        """The nearest integers to the mean, and the even one of two that are as near."""
        rows = sums.reshape(self.parts, -1)
        change = rows[0] * (self.step / self.total_weight)
        whole = old.astype(np.int64)  # what wraps around here comes back with the dtype
        estimate = old + change
        if self.parts == 2:
            upper = rows[1] * _UPPER_STEP
            estimate += np.ldexp(upper, _LOWER_BITS)
            nearest = np.rint(upper)
            whole += nearest.astype(np.int64) << _LOWER_BITS
            # If all sites have made the same change, all that is left of its upper part is float64's rounding.
            change += np.ldexp(np.where(np.abs(upper - nearest) < 2**-30, 0, upper - nearest), _LOWER_BITS)
        below = np.floor(change)
        whole += below.astype(np.int64)
        is_tie = np.abs(change - below - 0.5) <= min(math.ldexp(self.step / self.total_weight, 14), 2**-10)
        mean: Array = (whole + np.where(is_tie, whole & 1, change - below > 0.5)).astype(old.dtype)
        if self.parts == 2:  # the mean of very different numbers is only as exact as float64, and must not wrap
            mean[mean - estimate < -(2.0**63)] = np.iinfo(old.dtype).max
            mean[mean - estimate > 2.0**63] = np.iinfo(old.dtype).min
        return mean


def whole_change(new: Array, old: Array) -> list[Floats]:
    """The change of integers. For those of 64 bits: its part within ±2^47, and the rest in units of 2^48."""
    if new.itemsize < 8:
        return [new.astype(np.float64) - old]
    mask = 2**_LOWER_BITS - 1
    lower = (new & mask).astype(np.int64) - (old & mask).astype(np.int64)
    upper = (new >> _LOWER_BITS).astype(np.int64) - (old >> _LOWER_BITS).astype(np.int64)
    carry = (lower + 2 ** (_LOWER_BITS - 1)) >> _LOWER_BITS
    return [(lower - (carry << _LOWER_BITS)).astype(np.float64), (upper + carry).astype(np.float64)]


Code: TypeAlias = RoundedCode | PartlyFiniteCode | WholeCode
