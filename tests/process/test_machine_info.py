"""`sys_info -d` lists a machine's GPUs, and the packages that a job's code would find there."""

import asyncio
import os
from importlib.metadata import version

from msgspec import structs

from ccwf.admin.commands import render
from ccwf.process.machine_info import Machine
from ccwf.sandbox.settings import ExecutorSettings
from tests.sandbox import needs
from tests.support.packages import install


def details(directory, **settings):
    return asyncio.run(Machine(directory, lambda: ExecutorSettings(**settings)).describe(detailed=True))


def install_nvidia_smi(directory, monkeypatch, script):
    (directory / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (directory / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)


@needs.bubblewrap
def test_the_packages_are_those_within_the_sandbox(tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch, "echo 'A100, 40960 MiB'; echo 'T4, 15360 MiB'")
    install(tmp_path / "for-jobs", "imaging", "1.4")
    (tmp_path / "for-jobs/broken-1.dist-info").mkdir()
    install(tmp_path / "for-the-daemon", "monitoring", "2")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "for-the-daemon"))
    facts = details(tmp_path, sandbox=True, environment=(f"PYTHONPATH={tmp_path / 'for-jobs'}",))
    assert facts.gpus == ["A100, 40960 MiB", "T4, 15360 MiB"]
    assert facts.packages["imaging"] == "1.4"
    assert facts.packages["numpy"] == version("numpy")
    assert "monitoring" not in facts.packages


def test_what_cannot_be_listed_is_unknown_and_the_reason_stays_at_the_machine(tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch, "echo 'Driver/library version mismatch'; exit 18")
    facts = details(tmp_path, python="/no/such/python")
    assert (facts.gpus, facts.packages) == (None, None)
    assert render.machines({"bern": structs.asdict(facts)}).count("unknown; see its log") == 2


def test_the_table_shows_where_machines_differ():
    found = {
        "bern": {"gpus": ["T4"], "packages": {"monai": "1.4", "numpy": "2.0"}},
        "basel": {"gpus": [], "packages": {"monai": "1.3", "numpy": "2.0", "odd\x1b[2J": "1"}},
    }
    text = render.machines(found)
    rows = [line.split() for line in text.splitlines()]
    for row in ("bern T4", "basel none", "monai 1.4 bern", "monai 1.3 basel", "numpy 2.0 all"):
        assert row.split() in rows
    assert "\x1b" not in text
