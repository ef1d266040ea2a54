"""A site's part of a `private_sum` before its noise: the sum of its patients' vectors, each clipped, as integers.

One patient moves that sum by at most `clip`, whatever the rows hold. So no value may raise an error or a warning here,
and no patient's vector may depend on another's rows. The unit of the integers is the noise's sigma / `STEPS`.
"""

import io
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ..errors import Error
from .arrays import Array, as_array

STEPS = 2**24  # of the grid, in one sigma of the noise
MAX_HELD = 2**28  # bytes of the vectors of patients who may have further rows, in memory
_PIECE = 2**20  # numbers that are worked on at a time, unless one vector has more
_USAGE = "the function of a private_sum yields pairs: a dict of arrays with one row for each example, and the rows' "
_USAGE += "patient ids"

Pieces = Iterator[tuple[list[str], Array]]
"""Patients' ids, and a matrix of float64 with a row for each. An id may come any number of times."""


class PatientSumTerms(NamedTuple):
    """How the rows that a function yields for a `private_sum` become one vector of integers. All of it is public."""

    shapes: dict[str, tuple[int, ...]]
    """Those of one row's arrays, in the order of the vector."""
    clip: float
    rho: float
    patient_column: str | None = None
    """Where the site's policy says that its tables have their patients' ids."""
    counts_patients: bool = False
    """Whether the rows' arrays are ignored, and each patient's vector is the number 1."""


def grid_step(terms: PatientSumTerms) -> float:
    """What one unit of the integers stands for."""
    return terms.clip / math.sqrt(2 * terms.rho) / STEPS


def vector_size(terms: PatientSumTerms) -> int:
    return sum(math.prod(shape) for shape in terms.shapes.values())


def sum_of_patients(batches: Callable[[], object], terms: PatientSumTerms, workdir: Path) -> Array:
    """Add each patient's rows of what `batches()` yields, clip that, and return the sum over the patients as int64.

    Once memory is full, the patients in it are taken to be complete. If one of them comes again after all, `batches`
    is called a second time, and all vectors wait in a file without a name in `workdir`.
    """
    total = _sum_if_grouped(_pieces(batches(), terms), terms)
    if total is None:
        with tempfile.TemporaryFile(dir=workdir) as file:
            held = _HeldPatients(terms, file)
            for ids, rows in _pieces(batches(), terms):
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
        step = _rows_in_a_piece(self._size)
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
    integers = scaled.astype(np.int64)
    # The guarantee rests on this exact check, and not on the floats above.
    integers[np.einsum("ij,ij->i", integers, integers) > math.floor(2 * Fraction(terms.rho) * STEPS**2)] = 0
    return integers


def _rows_in_a_piece(size: int) -> int:
    return max(_PIECE // size, 1)


def _pieces(batches: object, terms: PatientSumTerms) -> Pieces:
    """Check the batches, and cut them into pieces. A row without an id is dropped: it may be any patient's."""
    if not isinstance(batches, Iterable) or isinstance(batches, Mapping):
        raise Error(_USAGE)
    size = vector_size(terms)
    step = _rows_in_a_piece(size)
    for batch in batches:
        if not (isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[0], Mapping)):
            raise Error(_USAGE)
        ids = _ids(batch[1])
        arrays = [np.ones(len(ids))] if terms.counts_patients else _arrays(batch[0], len(ids), terms)
        for start in range(0, len(ids), step):
            some = ids[start : start + step]
            parts = [array[start : start + step].reshape(len(some), -1) for array in arrays]
            with np.errstate(all="ignore"):
                rows = np.concatenate(parts, axis=1, out=np.empty((len(some), size)), casting="unsafe")
            if all(some):
                yield some, rows
            elif any(some):
                yield [id for id in some if id], rows[[bool(id) for id in some]]


def _arrays(given: Mapping[str, Any], rows: int, terms: PatientSumTerms) -> list[Array]:
    """A batch's arrays in the order of the vector, without those that have no numbers."""
    for name in given.keys() ^ terms.shapes.keys():
        problem = "has {!r}, which `shapes` lacks" if name in given else "lacks {!r}, which `shapes` has"
        raise Error(f"a batch of a private_sum {problem.format(name)}")
    arrays = {name: as_array(name, given[name]) for name in terms.shapes} if rows else {}
    for name, array in arrays.items():
        if array.shape != (expected := (rows, *terms.shapes[name])):
            raise Error(
                f"{name!r} in a batch of a private_sum has the shape {array.shape}, and not {expected}: "
                "one row for each patient id, of the shape that `shapes` gives"
            )
    return [array for array in arrays.values() if array.size]


def _ids(given: Any) -> list[str]:
    """Each id as text, so that 17, 17.0 and "17" are one patient. A missing id is empty."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise Error(f"{_USAGE}, as a list or an array")
    return [_id(id) for id in given]


def _id(given: Any) -> str:
    match given.tolist() if hasattr(given, "tolist") else given:
        case str(text):
            return text.strip()
        case bytes(data):
            return data.decode(errors="surrogateescape").strip()
        case int(number):
            return str(int(number))
        case float(number):
            return "" if math.isnan(number) else str(int(number) if number.is_integer() else number)
        case other if other is None or type(other).__name__ == "NAType":  # pandas is not imported here
            return ""
    raise Error(f"a patient id is a whole number or text, and not a {type(given).__name__}")
