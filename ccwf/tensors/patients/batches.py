"""The batches that the function of a `private_sum` yields, as ids and matrices."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np

from ...errors import Error
from ..arrays import Array, as_array
from .terms import PatientSumTerms, vector_size

_PIECE = 2**20  # numbers that are worked on at a time, unless one vector has more
_USAGE = "the function of a private_sum yields pairs: a dict of arrays with one row for each example, and the rows' "
_USAGE += "patient ids"
_WHOLE_NUMBER = re.compile(r"\+?(-?)([0-9]+)(?:\.0*)?")
_NO_ID = frozenset(
    ("none", "nan", "<na>", "nat", "na", "n/a", "#n/a", "null", "inf", "-inf")
)  # as `str` or a file has it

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
    arrays = {name: _numbers(name, given[name]) for name in terms.shapes} if rows else {}
    for name, array in arrays.items():
        if array.shape != (expected := (rows, *terms.shapes[name])):
            raise Error(
                f"{name!r} in a batch of a private_sum has the shape {array.shape}, and not {expected}: "
                "one row for each patient id, of the shape that `shapes` gives"
            )
    return [array for array in arrays.values() if array.size]


def _numbers(name: str, given: Any) -> Array:
    """As `as_array`. But one missing value makes objects of a whole list or column, and must not fail the sum."""
    if isinstance(given, list | tuple | np.ndarray) or hasattr(given, "to_numpy"):
        with suppress(TypeError, ValueError, RuntimeError):  # which `as_array` puts into words
            if (array := np.asarray(given)).dtype == object:
                given = np.array([_number(each) for each in array.flat]).reshape(array.shape)
    return as_array(name, given)


def _number(given: Any) -> float:
    try:
        return math.nan if given is None or _is_missing_in_pandas(given) else float(given)
    except OverflowError:
        return math.inf


def _is_missing_in_pandas(given: object) -> bool:
    return type(given).__name__ in ("NAType", "NaTType")  # pandas is not imported here


def _ids(given: Any) -> list[str]:
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise Error(f"{_USAGE}, as a list or an array")
    return [_id(id) for id in given]


def _id(given: Any) -> str:
    """What all spellings of an id have in common, such as 17, 17.0, "17.0" and "0017". A missing id is empty.

    A patient under two ids would be clipped twice. And exports change the spelling: one empty cell makes pandas write
    a whole column as floats, and a spreadsheet drops leading zeros.
    """
    match given.tolist() if hasattr(given, "tolist") else given:
        case int(number):
            return str(int(number))
        case float(number) if number.is_integer():
            return str(int(number))
        case bytes(data):
            text = data.decode(errors="surrogateescape")
        case str() | float() | Decimal() | UUID() | None as other:
            text = str(other)
        case other if _is_missing_in_pandas(other):
            return ""
        case _:
            raise Error(f"a patient id is a whole number or text, and not a {type(given).__name__}")
    text = " ".join(unicodedata.normalize("NFKC", text).split()).casefold()
    if whole := _WHOLE_NUMBER.fullmatch(text):
        return whole[1] + (whole[2].lstrip("0") or "0")
    return "" if text in _NO_ID else text
