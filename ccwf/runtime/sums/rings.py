"""Arithmetic on vectors of integers modulo a power of two. A vector is the bytes of its integers, little-endian."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Vector: TypeAlias = NDArray[np.uint8]
_LIMB = 64  # bits of NumPy's widest integer, of which a wider one is made


class Ring(NamedTuple):
    """The integers modulo 2 to the power of `bits`, which is 8, 16, 32 or a multiple of 64."""

    bits: int

    def add(self, total: Vector, other: Vector) -> None:
        """Add `other` to `total`, in place.

        The limbs of a wide integer carry into each other, or the sum would show the sites' large and small digits
        apart. Nothing carries from one integer to the next, which would show how many of the inputs were negative.
        """
        sums = self._limbs(total)
        terms = self._limbs(other)
        sums += terms
        if self.bits > _LIMB:
            carries = sums < terms
            for limb in range(1, sums.shape[1]):
                carry = carries[:, limb - 1]
                sums[:, limb] += carry
                carries[:, limb] |= carry & (sums[:, limb] == 0)

    def subtract(self, total: Vector, other: Vector) -> None:
        """Subtract `other` from `total`, in place. A wide ring uses that `a - b` is `~(~a + b)`."""
        if self.bits <= _LIMB:
            limbs = self._limbs(total)
            limbs -= self._limbs(other)
            return
        np.invert(total, out=total)
        self.add(total, other)
        np.invert(total, out=total)

    def _limbs(self, vector: Vector) -> NDArray[np.unsignedinteger]:
        """The same memory, with a row for each integer."""
        width = min(self.bits, _LIMB)
        return vector.view(f"<u{width // 8}").reshape(-1, self.bits // width)
