import errno
import io
import mmap
import os
import sys

import numpy as np
import pytest

from ccwf.errors import ProtocolError
from ccwf.execution import reply_files
from ccwf.execution.calls import Call, Task
from ccwf.execution.model_stream import (
    encode_with_models,
    from_bytes_with_models,
    in_shared_memory,
    read_with_models,
    to_bytes_with_models,
    would_be_streamed,
)
from ccwf.execution.reply_files import ReplyFiles
from ccwf.tensors import buffers
from ccwf.tensors.buffers import LARGE, MAX_SHARED, allocate_shared, descriptor_of, page_out
from ccwf.tensors.packed import Packed, pack
from ccwf.tensors.snapshot_file import SnapshotFile, read_snapshot

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares models")


def model_of(size):
    return pack({"w": np.random.default_rng(size).integers(0, 256, size, np.uint8)})


def read(parts, kind, **options):
    stream = io.BytesIO(b"".join(parts))
    return read_with_models(stream.readinto, kind, **options)


def limit_files_to(room, monkeypatch):
    write = os.pwrite

    def write_to_small_disk(descriptor, data, offset):
        if offset >= room:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data[: room - offset], offset)

    monkeypatch.setattr(os, "pwrite", write_to_small_disk)


def test_a_call_arrives_with_its_model():
    model = pack({"half": np.ones((2, 3), np.float16), "count": np.array(7), "empty": np.zeros((0, 2))})
    call = from_bytes_with_models(to_bytes_with_models(Call(Task.TRAIN, "a", round=4, model=model)), Call)
    assert (call.task, call.site, call.round, call.model.layout.tensors) == (Task.TRAIN, "a", 4, model.layout.tensors)
    np.testing.assert_equal(call.model.views(), model.views())


def test_a_model_that_occurs_twice_is_sent_once():
    model = model_of(10_000)
    data = to_bytes_with_models([model, model])
    first, second = from_bytes_with_models(data, list[Packed])
    assert first is second
    assert len(data) < 11_000


@pytest.mark.parametrize("length", [0, 2, 10, -1])
def test_a_message_that_is_cut_short_is_never_taken_for_whole(length):
    with pytest.raises(EOFError):
        from_bytes_with_models(to_bytes_with_models([model_of(100)])[:length], list[Packed])


@pytest.mark.parametrize("message", [[5], "text"], ids=["a model that is not attached", "another type"])
def test_a_malformed_message_is_refused(message):
    with pytest.raises(ProtocolError, match="malformed"):
        from_bytes_with_models(to_bytes_with_models(message), list[Packed])


@linux_only
def test_a_shared_model_is_not_copied_and_its_receiver_cannot_change_it():
    model = in_shared_memory(model_of(LARGE + 13))
    parts, (descriptor,) = encode_with_models([model], share=True)
    assert sum(map(len, parts)) < 1000
    (received,) = read(parts, list[Packed], next_descriptor=lambda: descriptor)
    assert np.array_equal(received.data, model.data)
    with pytest.raises(PermissionError):
        mmap.mmap(descriptor, LARGE)
    with pytest.raises(PermissionError):
        os.pwrite(descriptor, b"x", 0)
    with pytest.raises(PermissionError):
        os.ftruncate(descriptor, 0)


@linux_only
def test_whoever_was_given_a_shared_model_cannot_read_a_later_one():
    first = in_shared_memory(model_of(LARGE))
    expected = first.data.copy()
    parts, (descriptor,) = encode_with_models([first], share=True)
    (received,) = read(parts, list[Packed], next_descriptor=iter([descriptor]).__next__)
    del first
    allocate_shared(LARGE)[:] = 9
    assert np.array_equal(received.data, expected)


@linux_only
def test_shared_memory_is_reused_on_request_but_not_while_anything_can_still_see_it(monkeypatch):
    monkeypatch.setattr(buffers, "_shared_spare", buffers._shared_spare)  # so that the request ends with this test
    buffers.reuse_shared_memory()
    kept = allocate_shared(LARGE)[-5:]
    kept[:] = 7
    other = allocate_shared(LARGE)
    assert not other.any()
    del kept
    again = allocate_shared(LARGE)
    assert (again[-5:] == 7).all()
    assert os.pread(descriptor_of(again), 5, LARGE - 5) == bytes([7] * 5)


@linux_only
def test_the_engine_takes_no_model_in_shared_memory():
    model = in_shared_memory(model_of(LARGE))
    with pytest.raises(ProtocolError, match="could still change it"):
        read(encode_with_models([model], share=True).parts, list[Packed])


@linux_only
def test_shared_models_take_a_bounded_number_of_descriptors_and_give_them_back():
    held = [allocate_shared(LARGE) for _ in range(MAX_SHARED + 1)]
    descriptor = descriptor_of(held[0])
    assert descriptor_of(held[-1]) is None
    held.clear()
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)


@linux_only
def test_a_large_model_from_a_file_can_be_shared_too(tmp_path):
    model = model_of(2 * LARGE + 13)
    SnapshotFile(b"", [model]).write(tmp_path / "checkpoint")
    (stored,) = read_snapshot(tmp_path / "checkpoint").models
    shared = in_shared_memory(stored)
    assert [would_be_streamed(each) for each in (stored, shared, model_of(10))] == [True, False, False]
    assert shared.data.tobytes() == stored.data.tobytes() == model.data.tobytes()


def test_without_memfd_a_model_is_copied(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    model = in_shared_memory(model_of(LARGE))
    parts, descriptors = encode_with_models([model], share=True)
    assert descriptors == []
    assert np.array_equal(read(parts, list[Packed])[0].data, model.data)


@pytest.mark.parametrize("room", [None, 0, 3 * 2**20 + 1], ids=["enough room", "no room", "room for a part"])
def test_a_large_model_arrives_whole_whatever_the_disk_takes(tmp_path, monkeypatch, room):
    monkeypatch.setattr(reply_files, "IN_FILE_FROM", LARGE)
    if room is not None:
        limit_files_to(room, monkeypatch)
    models = [model_of(LARGE + 2**20 + 5), model_of(10)]
    large, small = read(encode_with_models(models).parts, list[Packed], files=ReplyFiles(tmp_path))
    page_out(large.data)
    assert np.array_equal(large.data, models[0].data)
    assert np.array_equal(small.data, models[1].data)
    assert room is not None or list(tmp_path.iterdir()) == []
