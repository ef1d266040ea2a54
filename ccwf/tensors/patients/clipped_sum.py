"""A site's part of a `private_sum` before its noise: the sum of its patients' vectors, each clipped, as integers.

One patient moves that sum by at most `clip`, whatever the rows hold. So no value may raise an error or a warning here,
and no patient's vector may depend on another's rows. The unit of the integers is the noise's sigma / `STEPS`.
"""

import io
import math
import tempfile
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import IO

import numpy as np

from ..arrays import Array
from .batches import Pieces, pieces_of, rows_in_a_piece
from .terms import STEPS, PatientSumTerms, grid_step, vector_size

MAX_HELD = 2**28  # bytes of the vectors of patients who may have further rows, in memory


def sum_of_patients(batches: Callable[[], object], terms: PatientSumTerms, workdir: Path) -> Array:
    """Add each patient's rows of what `batches()` yields, clip that, and return the sum over the patients as int64.

    Once memory is full, the patients in it are taken to be complete. If one of them comes again after all, `batches`
    is called a second time, and all vectors wait in a file without a name in `workdir`.
    """
    total = _sum_if_grouped(pieces_of(batches(), terms), terms)
    if total is None:
        with tempfile.TemporaryFile(dir=workdir) as file:
            held = _HeldPatients(terms, file)
            for ids, rows in pieces_of(batches(), terms):
                held.add(ids, rows)
            total = held.take_sum()
    return total


def _sum_if_grouped(pieces: Pieces, terms: PatientSumTerms) -> Array | None:
    """The sum, or None if a patient's rows lie too far apart for `MAX_HELD`."""
    held = _HeldPatients(terms, io.BytesIO())
    total = np.zeros(vector_size(terms), np.int64)
    complete: set[str] = set()
    for ids, rows in pieces:
        if not complete.isdisjoint(ids):
            return None
        held.add(ids, rows)
        if len(held.places) * total.nbytes >= MAX_HELD:
            last = ids[-1]
            rest = held.remove(last)  # whose rows may go on in the next piece
            complete.update(held.places.keys() - {last})
            total += held.take_sum()
            held.add([last], rest)
    return total + held.take_sum()


class _HeldPatients:
    """The sum of each patient's rows so far, as float64, one after the other in a file or in memory."""

    def __init__(self, terms: PatientSumTerms, file: IO[bytes]) -> None:
        self.places: dict[str, int] = {}
        self._terms = terms
        self._size = vector_size(terms)
        self._file = file

    def add(self, ids: list[str], rows: Array) -> None:
        known = len(self.places)
        places = np.array([self.places.setdefault(id, len(self.places)) for id in ids])
        if len(self.places) - known == len(ids):
            self._write(known, rows)
            return
        places, owners = np.unique(places, return_inverse=True)
        again = places[places < known].tolist()
        sums = np.zeros((places.size, self._size))
        for index, place in enumerate(again):
            sums[index] = self._read(place, 1)
        # One row after the other, so that the rounding does not depend on where other patients' rows cut the pieces.
        with np.errstate(all="ignore"):
            np.add.at(sums.reshape(-1), (self._size * owners[:, None] + np.arange(self._size)).ravel(), rows.ravel())
        for index, place in enumerate(again):
            self._write(place, sums[index])
        self._write(known, sums[len(again) :])

    def remove(self, id: str) -> Array:
        """Return a patient's vector, and leave zeros in its place."""
        vector = self._read(self.places[id], 1)
        self._write(self.places[id], np.zeros_like(vector))
        return vector

    def take_sum(self) -> Array:
        """Return the sum of the clipped vectors, and begin afresh."""
        total = np.zeros(self._size, np.int64)
        step = rows_in_a_piece(self._size)
        for start in range(0, len(self.places), step):
            vectors = self._read(start, min(step, len(self.places) - start))
            total += _clipped(np.sign(vectors) if self._terms.counts_patients else vectors, self._terms).sum(axis=0)
        self.places.clear()
        return total

    def _read(self, place: int, count: int) -> Array:
        self._file.seek(8 * self._size * place)
        return np.frombuffer(self._file.read(8 * self._size * count), np.float64).reshape(count, self._size)

    def _write(self, place: int, rows: Array) -> None:
        self._file.seek(8 * self._size * place)
        self._file.write(rows.reshape(-1).data)


def _clipped(vectors: Array, terms: PatientSumTerms) -> Array:
    """Shorten each vector to at most `clip`, and truncate it to the grid. One that is not finite becomes 0."""
    longest = math.sqrt(2 * terms.rho) * STEPS * (1 - 2**-30)  # in steps, less a margin for the rounding of floats
    with np.errstate(all="ignore"):
        peaks = np.abs(vectors).max(axis=1)
        scaled = vectors / peaks[:, None]  # so that no square overflows
        scaled[~np.isfinite(peaks) | (peaks == 0)] = 0
        lengths = np.sqrt(np.square(scaled).sum(axis=1))
        scaled *= np.nan_to_num(np.minimum(peaks / grid_step(terms), longest / lengths), posinf=0)[:, None]
    integers: Array = scaled.astype(np.int64)
    # The guarantee rests on this exact check, and not on the floats above.
    integers[np.einsum("ij,ij->i", integers, integers) > math.floor(2 * Fraction(terms.rho) * STEPS**2)] = 0
    return integers
