"""The batches that the function of a `private_sum` yields, as ids and matrices."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ...errors import Error
from ..arrays import Array, as_array
from .terms import PatientSumTerms, vector_size

_PIECE = 2**20  # numbers that are worked on at a time, unless one vector has more
_USAGE = "the function of a private_sum yields pairs: a dict of arrays with one row for each example, and the rows' "
_USAGE += "patient ids"

Pieces = Iterator[tuple[list[str], Array]]
"""Patients' ids, and a matrix of float64 with a row for each. An id may come any number of times."""


def rows_in_a_piece(size: int) -> int:
    return max(_PIECE // size, 1)


def pieces_of(batches: object, terms: PatientSumTerms) -> Pieces:
    """Check the batches, and cut them into pieces. A row without an id is dropped: it may be any patient's."""
    if not isinstance(batches, Iterable) or isinstance(batches, Mapping):
        raise Error(_USAGE)
    size = vector_size(terms)
    step = rows_in_a_piece(size)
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
        remedy = "For dp_sgd, let `trainable` name exactly the tensors that `gradients` yields"
        raise Error(f"a batch of a private_sum {problem.format(name)}. {remedy}")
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
