import re

from tests.cli.inline import ccwf
from tests.end_to_end.harness import place_of, write_job


def bundle_hash(job):
    (digest,) = re.findall(r"^bundle ([0-9a-f]{64})$", ccwf("check", job).stdout, re.MULTILINE)
    return digest


def test_the_bundle_hash_follows_the_content_and_the_training_code_is_not_run(tmp_path):
    job, twin = (write_job(tmp_path / name, "raise SystemExit('imported')") for name in ("one", "two"))
    digest = bundle_hash(job)
    assert bundle_hash(twin) == digest
    (twin / "extra.py").write_text("")
    assert bundle_hash(twin) != digest


def test_all_faults_are_listed_at_once_with_line_and_suggestion(tmp_path):
    workflows = [{"use": "swarm", "num_round": 3, "starting_client": "zurick"}, {"use": "cyclik"}]
    job = write_job(tmp_path, workflows=workflows)
    command = ccwf("check", job, "--sites", "bern,zurich", code=2)
    faults = command.stderr.splitlines()
    assert (len(faults), command.stdout) == (3, "")
    for wrong, right in [("num_round", "num_rounds"), ("zurick", "zurich"), ("cyclik", "cyclic")]:
        place = place_of(wrong, job / "job.yaml")
        assert any(f"{place}: " in fault and f"Did you mean {right!r}?" in fault for fault in faults), faults
