import asyncio
import enum
import threading
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import ccwf
from ccwf.codec import decode, encode
from ccwf.tensors.average import RefusedUpdate, Term, average
from ccwf.tensors.layout import Tensor
from ccwf.tensors.model_files import read_model, write_model
from ccwf.tensors.packed import CHUNK, WINDOW, pack
from ccwf.tensors.update import pack_update


def mean(*weighted):
    terms = [Term(f"s{i}", pack({"t": value}), weight) for i, (weight, value) in enumerate(weighted)]
    return asyncio.run(average(terms)).views()["t"]


def test_odd_tensors_survive_a_snapshot_and_a_file(tmp_path):
    tied = np.arange(6.0).reshape(2, 3)
    weights = {
        "mask": np.array([True, False, True]),
        "count": np.array(7),
        "empty": np.zeros((0, 4), np.float16),
        "brain": np.array([1.5, -2], ml_dtypes.bfloat16),
        "big-endian": np.array([1, 2], ">f4"),
        "transposed": tied.T,
        "tied": tied,
    }
    write_model(pack(weights), tmp_path / "m.safetensors")
    found = read_model(tmp_path / "m.safetensors")
    assert list(pack(weights).views()) == list(weights)
    for name, value in weights.items():
        assert (found[name].dtype.name, found[name].shape) == (value.dtype.name, value.shape)
        assert np.array_equal(found[name], value)


@pytest.mark.parametrize("name", [np.str_("w"), enum.StrEnum("Name", "w").w, enum.Enum("Name", {"W": "w"}, type=str).W])
def test_a_name_of_another_kind_of_string_becomes_a_plain_one_that_can_be_sent(name):
    shared = np.ones(2)
    tensors = pack({name: shared, "tied": shared}).layout.tensors
    assert decode(encode(tensors), tuple[Tensor, ...]) == tensors
    assert [type(text) for text in (tensors[0].name, tensors[1].tied_to)] == [str, str]
    assert (tensors[0].name, tensors[1].tied_to) == ("w", "w")


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.0.0", reason="NumPy 1 has no such arrays")
def test_more_dimensions_than_a_message_holds_are_refused():
    assert pack({"t": np.ones((1,) * 32)}).layout.nbytes == 8
    with pytest.raises(ccwf.Error, match="'t' has 33 dimensions, and at most 32"):
        pack({"t": np.ones((1,) * 33)})


@pytest.mark.parametrize(
    ("weights", "reason"),
    [
        ({"__metadata__": np.ones(1)}, "reserve"),
        ({"t": np.array(["text"])}, "'t' has dtype"),
        ({"t": [[1], [1, 2]]}, "'t' is not an array"),
        ({1: np.ones(1)}, "name is a string"),
        ({"t\udc80": np.ones(1)}, "name .* is not valid Unicode"),
        (np.ones(1), "not ndarray"),
    ],
)
def test_what_is_no_model_is_refused(weights, reason):
    with pytest.raises(ccwf.Error, match=reason):
        pack(weights)


def test_an_update_is_cast_to_the_models_dtypes_unless_it_does_not_fit():
    base = pack({"n": np.zeros(1, np.int8)})
    assert pack_update({"n": np.array([3.0])}, base)[0].views()["n"].tolist() == [3]
    for value in (300, np.nan, 2.6):
        with pytest.raises(ccwf.Error, match="'n' holds"):
            pack_update({"n": np.array([value])}, base)


def test_files_that_are_damaged_or_would_run_code_are_refused(tmp_path):
    np.savez(tmp_path / "pickle.npz", t=np.array([print], object))
    (tmp_path / "cut.safetensors").write_bytes(b"\x40\0\0\0\0\0\0\0{")
    (tmp_path / "cut.npz").write_bytes(b"PK")
    for name in ("pickle.npz", "cut.safetensors", "cut.npz", "missing.npz"):
        with pytest.raises(ccwf.Error, match=name):
            read_model(tmp_path / name)


def test_float16_does_not_overflow_and_integers_are_rounded():
    assert mean((10**6, np.float16(60000)), (10**6, np.float16(60000))) == 60000
    assert mean((1, np.uint8(255)), (2, np.uint8(254))) == 254
    assert mean((1, np.array([True, False])), (2, np.array([False, True]))).tolist() == [False, True]


def test_large_integers_on_which_the_sites_agree_are_kept():
    value = np.array([2**63 - 1, 2**53 + 1])
    assert mean((3, value), (4, value)).tolist() == value.tolist()


def test_the_aggregator_itself_refuses_a_bad_update_by_site_and_tensor():
    with pytest.raises(RefusedUpdate, match=r"s1 .* 't' holds NaN"):
        mean((1, np.ones(2)), (1, np.array([1, np.nan])))
    with pytest.raises(RefusedUpdate, match=r"s1 .* 't' has shape"):
        mean((1, np.ones(2)), (1, np.ones(3)))


def test_the_aggregators_memory_does_not_grow_with_the_number_of_sites():
    class Far:
        layout = pack({"t": np.zeros(CHUNK // 2, np.float32)}).layout

        async def read(self, offset, length):
            return np.zeros(length, np.uint8)

    tracemalloc.start()
    asyncio.run(average([Term(str(site), Far(), 1) for site in range(100)]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Far.layout.nbytes + (16 + WINDOW + 8) * CHUNK < 100 * Far.layout.nbytes / 4


def test_a_large_model_is_summed_off_the_loop_and_a_nan_far_inside_it_is_found():
    threads = set()

    class Watching:
        side_by_side = False

        def apply(self, part, reduced):
            threads.add(threading.current_thread())
            return reduced

    values = np.arange(CHUNK // 4 + 3, dtype=np.float32)
    terms = [Term(f"s{k}", pack({"t": values * k}), 1) for k in range(7)]
    np.testing.assert_array_equal(asyncio.run(average(terms, rule=Watching())).views()["t"], values * 3)
    assert threads
    assert threading.current_thread() not in threads
    values[-2] = np.nan
    with pytest.raises(RefusedUpdate, match=r"last .* 't' holds NaN"):
        asyncio.run(average([*terms, Term("last", pack({"t": values}), 1)]))


def test_a_model_file_follows_the_umask_and_a_killed_writer_leaves_nothing_for_long(tmp_path, monkeypatch):
    def killed(weights, path, metadata):
        path.with_name(".tmpABCDEF").write_text("half a model")
        raise SystemExit

    model, path = pack({"w": np.ones(3)}), tmp_path / "models" / "last.safetensors"
    with monkeypatch.context() as patch:
        patch.setattr("safetensors.numpy.save_file", killed)
        patch.setattr("shutil.rmtree", lambda *_, **__: None)
        with pytest.raises(SystemExit):
            write_model(model, path)
    write_model(model, path)
    (tmp_path / "plain").touch()
    assert (list(path.parent.iterdir()), path.stat().st_mode) == ([path], (tmp_path / "plain").stat().st_mode)
