"""How the change of one block becomes integers, and how their sum over the sites becomes the mean."""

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
_HALF = 32  # bits of each of the two parts in which a 64-bit integer is summed
_LOW_HALF = 2**_HALF - 1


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

    Rounding to the nearest would not do. It loses small changes, and with a step that a dishonest site has inflated,
    only the site with the largest change would show in the sum.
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
        shares[...] = np.isfinite(change.new) * math.ceil(math.ldexp(change.weight / self.total_weight, 61))

    def mean_change(self, sums: Array, out: Floats) -> None:
        """Gives NaN for a number that no site has made finite."""
        changes, shares = sums.reshape(2, -1)
        out[...] = changes * (self.step / self.total_weight) / np.where(shares > 0, np.ldexp(shares, -61), np.nan)


class WholeCode(NamedTuple):
    """The code of integers and booleans, whose mean is exact: a whole-numbered weight, and each change times that.

    The weight is the site's own times a power of two, so that whole numbers of examples keep their exact ratios.
    """

    total_weight: float
    halves: int
    """2 for 64-bit integers, whose upper and lower halves are summed apart, and else 1."""
    bits: int = 64

    def integers(self, numbers: int) -> int:
        return 1 + self.halves * numbers

    def encode(self, out: Array, change: BlockChange, rounder: RandomRounder) -> None:
        _, exponent = math.frexp(self.total_weight)
        share = round(math.ldexp(change.weight, 29 - exponent))  # all shares, times 2^33, still fit into 63 bits
        out[0] = share
        out[1:] = share * (self._in_halves(change.new) - self._in_halves(change.old))

    def mean(self, sums: Array, old: Array) -> Array:
        """The nearest integers to the mean, and the even one of two that are as near."""
        shares = int(sums[0])
        if shares <= 0:
            raise Error("the sum of the sites' changes is malformed")
        quotient = remainder = np.zeros(old.size, np.int64)
        for half in sums[1:].reshape(self.halves, -1):  # a long division. What wraps around comes back below
            digit, remainder = np.divmod((remainder << _HALF) + half, shares)
            quotient = (quotient << _HALF) + digit
        below = old.astype(np.int64) + quotient
        mean: Array = below + (2 * remainder + (below & 1) > shares)
        return mean.astype(old.dtype)

    def _in_halves(self, values: Array) -> NDArray[np.int64]:
        if self.halves == 1:
            return values.astype(np.int64)
        return np.concatenate([values >> _HALF, values & _LOW_HALF]).astype(np.int64)


Code: TypeAlias = RoundedCode | PartlyFiniteCode | WholeCode
