"""Large models on their way back from an executor, which is a thread here."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from ccwf.errors import ProtocolError
from ccwf.execution import reply_files
from ccwf.execution.calls import Outcome
from ccwf.execution.lent_file import LentFile
from ccwf.execution.model_stream import encode_with_models, in_shared_memory
from ccwf.execution.reply_files import ReplyFiles
from ccwf.tensors.buffers import LARGE, page_out
from ccwf.tensors.packed import Packed, pack
from ccwf.tensors.snapshot_file import SnapshotFile
from tests.execution.test_connection import call, connected
from tests.execution.test_model_stream import limit_files_to, linux_only, read

pytestmark = linux_only
either_way = pytest.mark.parametrize("lends", [True, False], ids=["lent", "copied"])


@pytest.fixture(autouse=True)
def small_models_go_into_files(monkeypatch):
    monkeypatch.setattr(reply_files, "IN_FILE_FROM", LARGE)


def filled(value, size=LARGE):
    return pack({"w": np.full(size, value, np.uint8)})


def holds(model, value, size=LARGE):
    return model.data.size == size and (model.data == value).all()


def open_files(directory):
    """The inodes of the nameless files that this process has open there."""
    inodes = set()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # another thread may close a file at any time
            if link.readlink().parent == directory:
                inodes.add(link.stat().st_ino)
    return inodes


def run(files, work, steps):
    """`steps` gets a function that asks for a round's outcome."""

    async def main():
        given = in_shared_memory(filled(0))
        async with connected(lambda server, call: work(call.round), files=files) as connection:
            await steps(lambda round: connection.request(call(round, given)))

    asyncio.run(main())


@either_way
def test_a_file_is_reused_but_not_while_anything_can_still_see_its_model(tmp_path, lends):
    async def steps(train):
        kept = (await train(1)).model.data[-5:]
        assert holds((await train(2)).model, 2)
        files = open_files(tmp_path)
        descriptors = psutil.Process().num_fds()
        for round in range(3, 7):
            await asyncio.sleep(0)  # the loop holds a finished request's result until its next turn
            assert holds((await train(round)).model, round)
        assert (kept == 1).all()
        assert len(files) == 2
        assert len(open_files(tmp_path)) <= 3
        assert psutil.Process().num_fds() <= descriptors + 3

    run(ReplyFiles(tmp_path, lends=lends), lambda round: Outcome(filled(round)), steps)


def test_the_file_that_was_freed_last_is_lent_next(tmp_path):
    files = ReplyFiles(tmp_path, lends=True)
    model = read(encode_with_models(filled(3), lent_file=LentFile(files.lend()[0])).parts, Packed, files=files)
    assert os.fstat(files.lend()[0]).st_size == 0
    del model
    assert os.pread(files.lend()[0], 2, 0) == bytes([3, 3])


@either_way
def test_an_update_and_a_large_state_of_other_sizes_do_not_mix(tmp_path, lends):
    def work(round):
        return Outcome(filled(round, LARGE + 9 - round), state=SnapshotFile(b"", [filled(100 + round, LARGE + round)]))

    async def steps(train):
        for round in range(4):
            outcome = await train(round)
            page_out(outcome.model.data[5000:9000])
            assert holds(outcome.model, round, LARGE + 9 - round)
            assert holds(outcome.state.models[0], 100 + round, LARGE + round)

    run(ReplyFiles(tmp_path, lends=lends), work, steps)


@pytest.mark.parametrize("room", [0, 3 * 2**20 + 1])
def test_an_update_that_does_not_fit_its_lent_file_arrives_whole_and_takes_no_room(tmp_path, monkeypatch, room):
    limit_files_to(room, monkeypatch)

    async def steps(train):
        assert holds((await train(5)).model, 5)

    files = ReplyFiles(tmp_path, lends=True)
    run(files, lambda round: Outcome(filled(round)), steps)
    assert open_files(tmp_path) == set()


def test_a_model_in_a_lent_file_is_not_sent_as_well(tmp_path):
    files = ReplyFiles(tmp_path, lends=True)
    parts = encode_with_models(filled(3), lent_file=LentFile(files.lend()[0])).parts
    assert sum(map(len, parts)) < 1000
    assert holds(read(parts, Packed, files=files), 3)


@either_way
def test_a_claim_that_a_model_is_in_a_file_is_refused_unless_that_was_lent_and_written(tmp_path, lends):
    files = ReplyFiles(tmp_path, lends=lends)
    assert len(files.lend()) == lends
    with (tmp_path / "other").open("wb") as other:
        parts = encode_with_models(filled(3), lent_file=LentFile(other.fileno())).parts
    with pytest.raises(ProtocolError, match="lent file"):
        read(parts, Packed, files=files)
