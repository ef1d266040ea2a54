"""Exact samples of the discrete Gaussian, by the method of Canonne, Kamath and Steinke (2020), on whole arrays.

It uses integers only, since the gaps between floats can show what noise was added to. The bits come from AES in
counter mode, under a key from the operating system that is used for one vector and never stored.
"""

import os

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Booleans = NDArray[np.bool_]

MAX_SIGMA = 2**24
_MAX_MULTIPLE = 120  # of sigma in a sample, whose square must fit 63 bits. The tail beyond has a mass below e^-7000
_FEWEST_CANDIDATES = 2**11  # in a block. A large sample takes more steps, which so many others hide
_MOST_CANDIDATES = 2**16  # so that a block stays in the processor's cache


def new_key() -> bytes:
    """The only source of the noise's randomness. Tests replace this function; no job, order or setting reaches it."""
    return os.urandom(32)


def discrete_gaussian(count: int, sigma: int) -> Integers:
    """Draw `count` integers, each x with a probability in proportion to exp(-x² / 2 sigma²)."""
    assert 1 <= sigma <= MAX_SIGMA
    coins = _Coins(new_key())
    samples = np.empty(count, np.int64)
    done = 0
    while done < count:
        candidates = min(max(3 * (count - done), _FEWEST_CANDIDATES), _MOST_CANDIDATES)
        laplace = _discrete_laplace(coins, candidates, sigma)
        accepted = laplace[coins.with_exp((np.abs(laplace) - sigma) ** 2, 2 * sigma**2)][: count - done]
        samples[done : done + accepted.size] = accepted
        done += accepted.size
    return samples


def _discrete_laplace(coins: "_Coins", candidates: int, scale: int) -> Integers:
    """Draw up to `candidates` integers, each x with a probability in proportion to exp(-|x| / scale)."""
    remainders = coins.below(scale, candidates)
    remainders = remainders[coins.with_small_exp(remainders, scale)]
    multiples = coins.geometric(remainders.size)
    sizes = remainders + scale * multiples
    is_negative = coins.below(2, sizes.size) == 1
    is_kept = (multiples < _MAX_MULTIPLE) & ~(is_negative & (sizes == 0))  # or 0 would come under both signs
    signed: Integers = np.where(is_negative, -sizes, sizes)[is_kept]
    return signed


class _Coins:
    """Random choices whose probabilities are exact."""

    def __init__(self, key: bytes) -> None:
        self._stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()

    def below(self, bound: int, count: int) -> Integers:
        """Uniform integers from 0 to `bound` - 1."""
        words: Integers = np.frombuffer(self._stream.update(bytes(8 * count)), "<i8") & (2**63 - 1)
        if bound & (bound - 1) == 0:
            return words & (bound - 1)
        draws: Integers = words % bound
        if (uneven := np.flatnonzero(words >= 2**63 - 2**63 % bound)).size:  # these would favour the low values
            draws[uneven] = self.below(bound, uneven.size)
        return draws

    def with_small_exp(self, numerators: Integers, denominator: int) -> Booleans:
        """True with probability exp(-g), for each g = numerator / denominator from 0 to 1.

        Coins with the probabilities g, g/2, g/3 and so on are thrown until one fails. It is true if that one is odd.
        """
        results = np.ones(numerators.size, np.bool_)
        going_on = np.arange(numerators.size)
        throw = 1
        while going_on.size:
            going_on = going_on[self.below(denominator * throw, going_on.size) < numerators[going_on]]
            throw += 1
            results[going_on] = throw % 2 == 1
        return results

    def geometric(self, count: int) -> Integers:
        """How many coins of probability 1/e come up before one fails. It is k or more with probability exp(-k)."""
        results = np.zeros(count, np.int64)
        going_on = np.arange(count)
        while going_on.size:
            going_on = going_on[self.with_small_exp(np.ones(going_on.size, np.int64), 1)]
            results[going_on] += 1
        return results

    def with_exp(self, numerators: Integers, denominator: int) -> Booleans:
        """True with probability exp(-numerator / denominator), for numerators of any size."""
        wholes, rests = np.divmod(numerators, denominator)
        results = self.with_small_exp(rests, denominator)
        large = np.flatnonzero(results & (wholes > 0))
        results[large] = self.geometric(large.size) >= wholes[large]
        return results
