import weakref

import numpy as np
import pytest

from ccwf.tensors.buffers import LARGE, allocate
from ccwf.tensors.packed import pack


def large(value):
    return pack({"a": np.full(LARGE // 4, value, np.float32), "b": np.array(value)})


def test_a_copy_can_be_changed_without_changing_the_original_or_other_copies():
    model = large(1)
    first, second = model.copy(), model.copy()
    first["a"] += 1
    first["b"] += 1
    assert (first["a"][-1], second["a"][-1], model.views()["a"][-1], model.views()["b"]) == (2, 1, 1, 1)


@pytest.mark.parametrize("keep", [lambda model: model.copy()["a"], lambda model: model.views()["a"][-5:]])
def test_memory_is_not_reused_while_anything_can_still_see_it(keep):
    kept = keep(large(1))
    for value in range(2, 5):
        large(value)
    assert (kept == 1).all()


def test_memory_is_reused_once_nothing_can_see_it():
    allocate(LARGE)[:] = 7
    assert (allocate(LARGE) == 7).all()


def test_a_small_tensor_that_is_kept_does_not_keep_its_model():
    weights = large(1).copy()
    memory, kept = weakref.ref(weights["a"].base), weights["b"]
    del weights
    assert (memory(), kept) == (None, 1)
