"""A model file gives back what went into it, and a PyTorch checkpoint opens without running anything."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from safetensors.torch import save_file as save_tensors

import ccwf
from ccwf.tensors.model_files import read_entries, read_model, write_model
from ccwf.tensors.origin import Origin
from ccwf.tensors.packed import pack


def metadata_of(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


def test_a_file_keeps_the_order_ties_buffers_and_extra_state(tmp_path):
    module = torch.nn.Linear(2, 2)
    module.also = module.weight
    module.register_buffer("a_queue", torch.arange(3))
    module.register_state_dict_post_hook(lambda module, state, *_: state.update(_extra_state={"unit": "mm"}))
    model = pack(module)
    write_model(model, path := tmp_path / "m.safetensors")
    found = read_model(path)
    assert list(found) == ["weight", "bias", "also", "a_queue", "_extra_state"]
    assert (found["also"] is found["weight"], found["_extra_state"]) == (True, {"unit": "mm"})
    assert pack(read_entries(path)).layout.tensors == model.layout.tensors
    assert [tensor.name for tensor in model.layout.tensors if tensor.buffer] == ["a_queue", "_extra_state"]
    assert set(load_file(path)) == {"weight", "bias", "also", "a_queue"}, "other programs find every tensor"


def test_a_file_names_its_job_round_and_bundle_under_one_key_and_has_the_same_bytes_each_time(tmp_path):
    model = pack({"w": np.ones(2)})
    assert len({write_model(model, tmp_path / "m", Origin("id", 7, "abc")) for _ in range(5)}) == 1
    [(key, text)] = metadata_of(tmp_path / "m").items()
    assert key == "ccwf"
    assert json.loads(text).items() >= {"format": 2, "job": "id", "round": 7, "bundle": "abc"}.items()


def test_a_file_that_records_no_order_is_read_by_its_numbers(tmp_path):
    names = [f"layer{index}.w" for index in range(12)]
    save_file({name: np.ones(1, ("f4", "f8")[len(name) % 2]) for name in names}, tmp_path / "m.safetensors")
    assert list(read_model(tmp_path / "m.safetensors")) == names


def test_metadata_that_another_program_has_outdated_changes_no_value(tmp_path):
    tied = torch.ones(2)
    write_model(pack({"gone": np.ones(1), "z": tied, "b": tied}), path := tmp_path / "m.safetensors")
    save_file({"a": np.ones(1), "z": np.ones(2, "f4"), "b": np.zeros(2, "f4")}, path, metadata_of(path))
    assert [(name, value.tolist()) for name, value in read_model(path).items()] == [
        ("z", [1, 1]),
        ("b", [0, 0]),
        ("a", [1]),
    ]


@pytest.mark.parametrize(
    ("text", "fault"),
    [('{"format": 99}', r"has format 99, .* Upgrade"), ('{"format": 2}', "damaged"), ("[" * 9999, "damaged")],
    ids=["later", "incomplete", "deep"],
)
def test_metadata_that_cannot_be_read_is_refused(tmp_path, text, fault):
    save_file({"w": np.ones(1)}, tmp_path / "m.safetensors", {"ccwf": text})
    with pytest.raises(ccwf.Error, match=fault):
        read_model(tmp_path / "m.safetensors")


def test_a_float8_tensor_in_a_file_is_refused_by_name(tmp_path):
    save_tensors({"tiny": torch.ones(2).to(torch.float8_e4m3fn)}, tmp_path / "m.safetensors")
    with pytest.raises(ccwf.Error, match="'tiny' has dtype F8"):
        read_model(tmp_path / "m.safetensors")


class Runs:
    def __init__(self, function, path):
        self.call = function, (str(path),)

    def __reduce__(self):
        return self.call


def test_a_checkpoint_opens_with_notes_beside_its_weights_and_none_of_them_is_run(tmp_path):
    tied = torch.full((2,), 5.0)
    notes = {
        "auc": np.float64(0.8),
        "curve": np.arange(3),
        "options": argparse.Namespace(out=Path("x")),
        "history": defaultdict(list, loss=[np.float32(1)]),
        "code": Runs(eval, f"open({str(tmp_path / 'made')!r}, 'w')"),
    }
    torch.save({"model": {"z": tied, "a": tied}, **notes}, tmp_path / "m.pt")
    found = read_model(tmp_path / "m.pt")
    assert (list(found), found["z"].tolist(), found["z"] is found["a"]) == (["z", "a"], [5, 5], True)
    assert not (tmp_path / "made").exists()


def test_notes_among_the_tensors_are_left_out_with_a_warning(tmp_path):
    torch.save({"w": torch.ones(2), "epoch": 3, "auc": np.float64(0.8)}, tmp_path / "m.pt")
    warnings = []
    assert list(read_entries(tmp_path / "m.pt", warn=warnings.append).values()) == ["w"]
    assert warnings[0].endswith("'epoch', 'auc'")


@pytest.mark.parametrize(
    ("saved", "fault"),
    [
        (torch.nn.Linear(1, 1), "whole module"),
        ({"model": torch.nn.Linear(1, 1), "best": torch.ones(1)}, "'model'"),
        ({"net": {"w": torch.ones(1)}, "epoch": 1}, "'state_dict'"),
        ({"net": {"w": torch.ones(1)}, "best": torch.ones(1)}, "'net'"),
        ({"w": torch.ones(1), "b": np.ones(1)}, "'b'"),
    ],
)
def test_a_checkpoint_whose_weights_would_be_left_out_is_refused(tmp_path, saved, fault):
    torch.save(saved, tmp_path / "m.pt")
    with pytest.raises(ccwf.Error, match=fault):
        read_model(tmp_path / "m.pt")
