"""Updates that go straight from the arrays of a job's code into the engine's file."""

import os
import resource
import tempfile

import ml_dtypes
import numpy as np
import pytest

from ccwf.execution import lent_file, reply_files
from ccwf.execution.lent_file import LentFile
from ccwf.execution.model_stream import encode_with_models
from ccwf.execution.reply_files import ReplyFiles
from ccwf.tensors.layout import TensorError
from ccwf.tensors.packed import Packed, mark_constants, pack
from ccwf.tensors.update import pack_update
from tests.execution.test_model_stream import linux_only, read


@pytest.fixture(autouse=True)
def small_models_go_into_files(monkeypatch):
    monkeypatch.setattr(reply_files, "IN_FILE_FROM", 1)
    monkeypatch.setattr(lent_file, "_PIECE", 4096)


def first_weights():
    random = np.random.default_rng(0)
    tied = random.random((4, 5), np.float32)
    return {
        "large": random.random((300, 101), np.float32),
        "half": random.random(7).astype(ml_dtypes.bfloat16),
        "matrix": random.random((6, 3), np.float32),
        "count": np.array(3),
        "flags": np.array([True, False]),
        "empty": np.zeros((0, 2), np.float32),
        "mask": np.array([0, -np.inf], np.float32),
        "in": tied,
        "out": tied,
    }


BASE = mark_constants(pack(first_weights()))
CHANGES = {
    "none": lambda weights: {},
    "trained": lambda weights: {name: weights[name] + 1 for name in ("large", "count")},
    "last number": lambda weights: {"large": np.append(weights["large"].flat[:-1], np.float32(9)).reshape(300, 101)},
    "not contiguous": lambda weights: {"matrix": np.asfortranarray(weights["matrix"] * 2)},
    "other byte order": lambda weights: {"matrix": np.ones((6, 3), ">f4"), "count": np.array(4, ">i8")},
    "wider": lambda weights: {"matrix": weights["matrix"].astype(np.float64) / 3, "half": np.ones(7, np.float32)},
    "mostly converted": lambda weights: {"large": weights["large"].astype(np.float64) / 3},
    "one of a tie": lambda weights: {"out": weights["out"] + 1, "in": None},
    "left out": lambda weights: {"matrix": None},
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_update_in_the_file_is_the_one_that_memory_would_hold_and_is_not_sent_as_well(tmp_path, change):
    weights = BASE.copy()
    weights = {name: array for name, array in (weights | CHANGES[change](weights)).items() if array is not None}
    given = {name: array.tobytes() for name, array in weights.items()}
    expected, left_out = pack_update(weights, BASE)
    files = ReplyFiles(tmp_path, lends=True)
    (descriptor,) = files.lend()
    os.write(descriptor, bytes([255]) * 200_000)  # an earlier and longer update
    file = LentFile(descriptor)
    update, omitted = pack_update(weights, BASE, store=file.store)
    assert (os.pread(descriptor, 8, 0) == expected.data[:8].tobytes()) == (change != "mostly converted")
    assert given == {name: array.tobytes() for name, array in weights.items()}
    weights["large"][...] = 5  # as a script may, once `send` has returned
    parts = encode_with_models(update, lent_file=file).parts
    assert sum(map(len, parts)) < 2000
    received = read(parts, Packed, files=files)
    assert (received.layout.tensors, omitted) == (expected.layout.tensors, left_out)
    assert received.data.tobytes() == expected.data.tobytes()


@pytest.mark.parametrize(("name", "value"), [("large", np.nan), ("half", np.inf), ("mask", np.nan)])
def test_nan_and_infinity_are_refused_by_name(name, value):
    weights = BASE.copy()
    weights[name].reshape(-1)[-1] = value
    with tempfile.TemporaryFile() as file, pytest.raises(TensorError, match=f"tensor '{name}' holds"):
        pack_update(weights, BASE, store=LentFile(file.fileno()).store)


def test_a_later_model_of_the_reply_does_not_overwrite_the_update(tmp_path):
    files = ReplyFiles(tmp_path, lends=True)
    file = LentFile(*files.lend())
    update, _ = pack_update(BASE.copy(), BASE, store=file.store)
    state = pack({"w": np.ones(50_000)})
    received = read(encode_with_models([update, state], lent_file=file).parts, list[Packed], files=files)
    assert [model.data.tobytes() for model in received] == [BASE.data.tobytes(), state.data.tobytes()]


@linux_only
def test_on_a_full_disk_the_update_is_made_in_memory_and_still_checked():
    weights = BASE.copy()
    with open("/dev/full", "r+b") as full:  # noqa: PTH123
        file = LentFile(full.fileno())
        update, _ = pack_update(weights, BASE, store=file.store)
        assert read(encode_with_models(update, lent_file=file).parts, Packed).data.tobytes() == BASE.data.tobytes()
        weights["large"][-1, -1] = np.nan
        with pytest.raises(TensorError, match="'large' holds NaN"):
            pack_update(weights, BASE, store=LentFile(full.fileno()).store)


@pytest.mark.parametrize("straight_from_arrays", [True, False])
def test_a_disk_with_room_for_the_state_but_not_for_the_update_loses_neither(tmp_path, straight_from_arrays):
    files = ReplyFiles(tmp_path, lends=True)
    file = LentFile(*files.lend())
    state = pack({"w": np.ones(1000)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (BASE.data.size // 2, limits[1]))
    try:
        update, _ = pack_update(BASE.copy(), BASE, store=file.store if straight_from_arrays else None)
        received = read(encode_with_models([update, state], lent_file=file).parts, list[Packed], files=files)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [model.data.tobytes() for model in received] == [BASE.data.tobytes(), state.data.tobytes()]
