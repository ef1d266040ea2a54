"""The checks of data, disk and GPUs each name what is wrong, and what to do."""

import shutil
from types import SimpleNamespace

import pytest

from ccwf.owner import checks
from ccwf.owner.checks.machine import check_data, check_disk, check_gpus


@pytest.fixture(autouse=True)
def only_this_machine(monkeypatch, tmp_path):
    monkeypatch.setattr(checks, "CHECKS", (check_data, check_disk, check_gpus))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))


def verdicts(owner, code):
    return {verdict["subject"]: verdict for verdict in owner.asks("check", code)}


def install_nvidia_smi(tmp_path, script):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "bin/nvidia-smi").chmod(0o755)


def test_each_data_path_is_tried(owner, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "rows.csv").write_text("1\n")
    paths = {name: str(tmp_path / name) for name in ("empty", "rows.csv", "absent")}
    owner.configure(data={**paths, "remote": "s3://bucket/rows"})
    found = verdicts(owner, 1)
    assert [subject for subject, verdict in found.items() if not verdict["ok"]] == ["data for absent", "data for empty"]
    assert "To fix:\ndata for absent: Correct `data` in settings.yaml" in owner.says("check", 1)


def test_a_disk_that_is_nearly_full_fails(owner, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**28))
    assert "0.2 GiB free" in verdicts(owner, 1)["disk"]["found"]


def test_a_disk_on_which_no_job_would_start_fails(owner):
    (owner.kit / "settings.yaml").write_text("min_free_mib: 1000000000")
    assert "no job starts with less than min_free_mib" in owner.says("check", 1)


def test_gpus_are_listed_and_a_machine_without_a_driver_is_fine(owner, tmp_path):
    assert "none were found" in verdicts(owner, 0)["GPUs"]["found"]
    install_nvidia_smi(tmp_path, "echo 'A100, 40960 MiB'; echo 'T4, 15360 MiB'")
    assert verdicts(owner, 0)["GPUs"]["found"] == "A100, 40960 MiB; T4, 15360 MiB"


def test_a_path_that_the_user_may_not_search_is_no_faulty_driver(owner, tmp_path):
    (tmp_path / "bin/nvidia-smi").mkdir(parents=True)  # running it is denied in the same way, and to root too
    assert "none were found" in verdicts(owner, 0)["GPUs"]["found"]


def test_a_driver_that_does_not_work_fails(owner, tmp_path):
    install_nvidia_smi(tmp_path, "echo 'Driver/library version mismatch'; exit 18")
    assert "version mismatch" in verdicts(owner, 1)["GPUs"]["found"]
