"""What an output may hold, and its files on the disk."""

import numpy as np
import pytest

import ccwf
from ccwf.codec import encode, pack_value
from ccwf.storage.receipts import result_path
from ccwf.storage.stored_outputs import install_output, read_output, write_output
from ccwf.tensors.packed import pack_arrays
from ccwf.tensors.snapshot_file import SnapshotFile
from ccwf.workflow.output_codec import pack_output, unpack_output
from ccwf.workflow.output_files import MAX_FILES, OutputFiles
from tests.end_to_end.harness import files_in


@pytest.mark.parametrize(
    ("paths", "fault"),
    [
        *(([path], "is not a relative path") for path in ("", "/etc/a", "a//b", "a/")),
        *(([path], "begins with a dot") for path in ("../a", "a/../b", "./a", ".git/config")),
        *(([path], "a backslash, or a character") for path in ("a\\b", "a\0", "a\n", "\udc80")),
        (["a/" * 16 + "b"], "more than 16 parts"),
        (["é" * 128], "or 255 bytes"),
        *((pair, "clashes") for pair in (["a", "A"], ["a/b", "A/c"], ["a", "a/b"], ["a/b", "a"], ["é", "e\u0301"])),
        (map(str, range(MAX_FILES + 1)), "up to 10,000 files"),
    ],
)
def test_files_that_one_folder_cannot_safely_hold_are_refused(paths, fault):
    with pytest.raises(ccwf.Error, match=fault):
        OutputFiles(dict.fromkeys(paths, b""))


@pytest.mark.parametrize(
    "head",
    [
        ("../up", False, 1),
        ("flow", True, ["dict", "../../a", ["array", "0"]]),
        ("flow", True, ["list"]),
        ("flow", False, ["array", "7"]),
    ],
)
def test_a_reader_checks_what_a_site_has_sent(head):
    packed = pack_arrays({"head": np.frombuffer(pack_value(head), np.uint8), "0": np.zeros(1, np.uint8)})
    with pytest.raises(ccwf.Error, match="the output is malformed"):
        unpack_output(packed)


def test_values_come_back_as_they_were_and_others_are_named():
    value = {"text": "é" * 2**16, (1, None): {2**70, b"\0"}, "count": np.int32(3), "zero": 0, "flag": False}
    assert unpack_output(pack_output("flow", value)) == ("flow", value)
    with pytest.raises(ccwf.Error, match=r"the output\['a'\]\[0\] is a object"):
        pack_output("flow", {"a": [object()]})


def test_a_new_output_replaces_the_folder_unless_the_user_has_changed_that(tmp_path):
    def install(**files):
        write_output(pack_output("flow", OutputFiles(files)), tmp_path / "new")
        install_output(tmp_path / "new", tmp_path, "output-1")
        return {name: data for name, data in files_in(tmp_path / "outputs").items() if ".stored" not in name}

    install(a=b"1", b=b"1")
    assert install(a=b"2") == {"flow/a": b"2"}
    (tmp_path / "outputs/flow/notes").write_bytes(b"mine")
    assert install(a=b"3") == {"flow/a": b"3", "flow.changed/a": b"2", "flow.changed/notes": b"mine"}


def test_a_later_format_is_refused_as_such(tmp_path):
    SnapshotFile(encode({"format": 2}), []).write(path := result_path(tmp_path, "output-1"))
    with pytest.raises(ccwf.Error, match="format 2"):
        read_output(path)
