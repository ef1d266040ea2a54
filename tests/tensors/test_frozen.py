"""Models that are held as a frozen and a changing part, and their files."""

import asyncio

import numpy as np
import pytest

import ccwf
from ccwf.execution.model_stream import from_bytes_with_models, to_bytes_with_models
from ccwf.tensors.frozen.known_parts import KnownParts
from ccwf.tensors.frozen.split_model import SplitModel, SplitSource, content_checksum, packed_without, select
from ccwf.tensors.layout import TensorError
from ccwf.tensors.packed import Packed, pack
from ccwf.tensors.snapshot_file import SnapshotFile, frozen_files, read_snapshot
from ccwf.tensors.update import pack_update
from tests.support.same_model import tensor_digest

FROZEN = ["b", "d"]


def weights(seed=0):
    random = np.random.default_rng(seed)
    shapes = {"d": (100, 100), "a": (3,), "b": (20_000,), "c": (), "e": (0,)}
    return {name: random.normal(size=shape).astype("f8" if name == "d" else "f4") for name, shape in shapes.items()}


def split(values, known=None):
    whole = pack(values)
    return asyncio.run((known or KnownParts(asyncio.to_thread)).complete(packed_without(whole, FROZEN), whole))


class Offered:
    """A part at a peer, which counts how often it is fetched."""

    def __init__(self, part):
        self.layout = part.layout
        self.data = part.data
        self.fetches = 0

    async def load(self):
        self.fetches += 1
        await asyncio.sleep(0)
        return Packed(self.layout, self.data)


def receive(known, model, offered, times=1):
    async def load_all():
        sources = [SplitSource(model.layout, model.changing, offered, model.digest) for _ in range(times)]
        return await asyncio.gather(*(known.received(source).load() for source in sources))

    return asyncio.run(load_all())


def test_a_split_model_reads_as_the_whole_one_in_every_way():
    model = split(weights())
    whole = pack(weights())
    assert model.changing.layout.nbytes == 16
    assert tensor_digest(model.copy()) == tensor_digest(model.views()) == tensor_digest(weights())
    assert model.data.tobytes() == whole.data.tobytes()
    source = SplitSource(model.layout, model.changing, model.frozen, model.digest)
    for offset, length in [(0, 8), (79_992, 28), (160_008, 8), (0, whole.layout.nbytes)]:
        assert asyncio.run(source.read(offset, length)).tobytes() == whole.data[offset : offset + length].tobytes()
    assert list(asyncio.run(select(model, ["a", "d"]).load()).views()) == ["b", "c", "e"]
    assert content_checksum(model) == content_checksum(Packed(model.layout, whole.data))
    assert content_checksum(model) != content_checksum(split(weights() | {"b": weights(1)["b"]}))


def test_a_partial_update_has_only_what_was_trained_unless_little_is_left_out():
    base = pack(weights())
    update, left_out = pack_update({"a": np.ones(3)}, base, partial=True)
    assert (list(update.layout.by_name), left_out) == (["a"], ("d", "b", "c", "e"))
    update, left_out = pack_update({"d": weights(1)["d"], "b": weights(1)["b"]}, base, partial=True)
    assert (list(update.layout.by_name), left_out) == (list(weights()), ("a", "c", "e"))


def test_a_part_is_fetched_once_however_many_models_need_it_at_a_time():
    model = split(weights())
    offered = Offered(model.frozen)
    known = KnownParts(asyncio.to_thread)
    assert tensor_digest(receive(known, model, offered, times=3)[2].views()) == tensor_digest(weights())
    receive(known, model, offered)
    assert offered.fetches == 1


@pytest.mark.parametrize(("seed", "fetches"), [(0, 0), (1, 1)])
def test_a_part_is_cut_from_a_model_that_is_here_if_that_has_the_same_bytes(seed, fetches):
    model = split(weights())
    offered = Offered(model.frozen)
    known = KnownParts(asyncio.to_thread)
    known.note_model(here := pack(weights(seed)))
    assert tensor_digest(receive(known, model, offered)[0].views()) == tensor_digest(weights())
    assert (offered.fetches, here.layout.nbytes) == (fetches, model.layout.nbytes)


def test_a_part_that_does_not_have_its_digest_is_refused_and_not_kept():
    known = KnownParts(asyncio.to_thread)
    with pytest.raises(TensorError, match="do not have the digest"):
        receive(known, split(weights()), Offered(split(weights(1)).frozen))
    assert not known.digests()


def test_a_whole_model_is_split_only_if_it_has_every_byte_of_the_known_part():
    known = KnownParts(asyncio.to_thread)
    split(weights(), known)
    other = weights() | {"a": np.ones(3, np.float32)}
    assert isinstance(asyncio.run(known.split_if_known(pack(other))), SplitModel)
    other["b"][-1] += 1
    assert not isinstance(asyncio.run(known.split_if_known(pack(other))), SplitModel)


def test_an_infinity_in_a_frozen_part_is_refused_unless_the_model_is_known_to_have_it():
    values = weights()
    values["b"][7] = np.inf
    model = split(values)
    model.check_finite()
    with pytest.raises(TensorError, match="'b' holds infinity"):
        model.described_as(pack(values).layout.tensors).check_finite()


def test_a_split_model_crosses_to_the_executor_as_its_parts():
    model = split(weights())
    arrived = from_bytes_with_models(data := to_bytes_with_models([model, split(weights())]), list[Packed])
    assert (type(arrived[0]), arrived[0].layout.tensors) == (SplitModel, model.layout.tensors)
    assert tensor_digest(arrived[0].copy()) == tensor_digest(weights())
    other = SplitModel(model.layout, model.changing, model.frozen)
    assert len(to_bytes_with_models([model, other])) < 0.6 * len(data)


def test_a_part_that_the_executor_has_kept_does_not_cross_again():
    model = split(weights())
    data = to_bytes_with_models(model, kept=model.digest)
    assert len(data) < 1000
    assert tensor_digest(from_bytes_with_models(data, Packed, model.frozen).copy()) == tensor_digest(weights())
    with pytest.raises(ccwf.Error, match="said to have been kept"):
        from_bytes_with_models(data, Packed, split(weights(1)).frozen)


def test_files_share_their_frozen_part_and_folders_share_its_file(tmp_path):
    stored = SnapshotFile(b"body", [split(weights()), pack({"state": np.ones(3)})])
    paths = [tmp_path / "one/first", tmp_path / "one/second", tmp_path / "two/first"]
    assert {stored.write(path) for path in paths} == {stored.digest()}
    assert len({frozen_files(path)[0].stat().st_ino for path in paths}) == 1
    assert paths[0].stat().st_size < 1000
    found = read_snapshot(paths[2])
    assert (found.body, found.digest()) == (b"body", stored.digest())
    assert tensor_digest(found.models[0].views()) == tensor_digest(weights())


def test_only_a_file_with_a_frozen_part_has_format_3(tmp_path):
    SnapshotFile(b"", [pack(weights())]).write(tmp_path / "whole")
    SnapshotFile(b"", [split(weights())]).write(tmp_path / "split")
    assert [(tmp_path / name).read_bytes()[len(b"ccwf-stored")] for name in ("whole", "split")] == [2, 3]
    assert frozen_files(tmp_path / "whole") == []


@pytest.mark.parametrize("content", ["none", "cut short", "another part", "the file that names it"])
def test_a_file_does_not_open_without_its_very_frozen_part(tmp_path, content):
    SnapshotFile(b"", [split(weights())]).write(path := tmp_path / "first")
    SnapshotFile(b"", [split(weights(1))]).write(other := tmp_path / "second")
    [frozen] = frozen_files(path)
    contents = {
        "cut short": frozen.read_bytes()[:-1],
        "another part": frozen_files(other)[0].read_bytes(),
        "the file that names it": path.read_bytes(),
    }
    frozen.unlink()
    if content in contents:
        frozen.write_bytes(contents[content])
    with pytest.raises(ccwf.Error, match=frozen.name):
        read_snapshot(path)
