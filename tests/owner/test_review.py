"""Reading and deciding on jobs, with no daemon and no server."""

import os
import time

import pytest

from ccwf.job.files.bundle import pack
from ccwf.job.signed import as_new_job, sign_order
from ccwf.protocol.order import Order
from ccwf.site.approval.waiting_jobs import WaitingJob, WaitingJobs

JOB_YAML = b"name: toy\nexecutor: {module: task}\nworkflows: [{use: swarm}]\n"
ESCAPE = "\x1b[2J"


@pytest.fixture
def offer(owner):
    """Puts a job among the waiting ones, as the daemon would, and returns its id."""
    lead = owner.project.open("lead@example.org", "admin").identity

    def offer(files=None, overrides=None, sites=("a", "b"), **more):
        named = {"job.yaml": JOB_YAML, "task.py": b"rate = 1\n"} | (files or {})
        bundle = pack((name, name.endswith(".sh"), named[name]) for name in sorted(named))
        order = as_new_job(Order("", "toy", bundle.digest, overrides or {}, sites, 2, 0, {}, **more), lead.signer)
        waiting = WaitingJobs(owner.kit)
        waiting.put(order, WaitingJob(order=sign_order(lead, order), submitter=lead.signer, time=time.time()))
        waiting.bundle_path(bundle.digest).write_bytes(bundle.data)
        return order.job

    return offer


def statuses(owner):
    return [job["status"] for job in owner.asks("list_jobs")]


def test_showing_a_job_imports_nothing_of_it(owner, offer, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\n".encode()
    job = offer({"job.yaml": b"workflows: [{use: 'ring:Ring'}]", "ring.py": code, "task.py": code})
    text = owner.says(f"show_job {job} --all")
    assert "! The job brings the workflow 'ring:Ring'. That runs beside the job's keys" in text
    owner.says(f"approve_job {job}")
    assert not (tmp_path / "ran").exists()


def test_a_job_is_compared_with_the_last_approved_one_even_after_that_has_gone(owner, offer):
    first = offer({"old.py": b""})
    assert "No job of this name has been approved here." in owner.says(f"show_job {first}")
    owner.says(f"approve_job {first}")
    WaitingJobs(owner.kit).remove(first)
    owner.configure(data="/srv/more")
    second = offer({"task.py": b"rate = 2\n", "run.sh": b"curl\n"}, {"note": "new"}, ("a", "c"))
    text = owner.says(f"show_job {second}")
    for line in ("-rate = 1", "+rate = 2", "==> old.py (removed)", "+curl", "sites: was a, b, is a, c"):
        assert line in text.splitlines()
    assert set(owner.asks(f"show_job {second}")["changed_terms"]) == {"sites", "data", "override note"}


def test_what_cannot_be_read_is_pointed_out(owner, offer):
    hidden = {
        "__pycache__/task.cpython-312.pyc": b"\xcb\r\r\n\0",
        ".hidden/lib.so": b"\x7fELF\0",
        "weights.bin": b"\xff",
        "odd.py": b"# coding: of-a-plugin\n",
        "sly.py": b"# coding: unicode_escape\n# harmless \\nimport os\n",
    }
    job = offer(hidden | {"task.py": b"# harmless\rimport os\n"})
    cautions = [line for line in owner.says(f"show_job {job}").splitlines() if line.startswith("! ")]
    assert [name for name in hidden if not any(line.startswith(f"! {name} ") for line in cautions)] == []
    assert "    2 | import os" in owner.says(f"show_job {job} task.py").splitlines()


def test_the_overrides_that_run_are_shown_whole_and_not_the_orders_own_account(owner, offer):
    long = "x" * 3000 + "the middle" + "x" * 3000
    job = offer(overrides={"note": long}, settings={"params.note": "harmless"})
    text = owner.says(f"show_job {job}")
    assert long in text
    assert "harmless" not in text


def test_a_long_difference_says_that_it_is_cut(owner, offer):
    owner.says(f"approve_job {offer()}")
    job = offer({"task.py": b"# padding\n" * 3000 + b"import os\n"})
    assert "! The rest is left out." in owner.says(f"show_job {job}")
    assert "+import os" in owner.says(f"show_job {job} --all")


def test_a_jobs_text_stays_text(owner, offer):
    """The fixture fails on an escape character in any output."""
    owner.says(f"approve_job {offer()}")
    text = f"{ESCAPE}\u202e\x9b"
    job = offer({"a\u200b.txt": b"", "task.py": text.encode()}, {text: f"{text}\nstatus     approved"})
    (owner.kit / "jobs" / job).mkdir(parents=True)
    (owner.kit / "jobs" / job / "log.jsonl").write_text(f'{text}\n{{"event": "\\u001b"}}\n')
    output = owner.says(f"reject_job {job} '{text}'") + owner.says(f"show_job {job} --all") + owner.says("list_jobs")
    assert all(line.isprintable() for line in output.split("\n"))
    assert "status     approved" not in output.splitlines()


def test_a_sweep_is_one_question_and_a_rejection_withdraws_the_answer(owner, offer):
    first, second, other = offer(), offer(overrides={"lr": "0.5"}), offer(overrides={"note": "text"})
    assert owner.asks(f"approve_job {first[:8]}")["also"] == [second]
    assert statuses(owner) == ["queued", "queued", "waits for approval"]
    owner.says(f"reject_job {first} on second thoughts")
    third = offer(overrides={"lr": "0.7"})
    assert statuses(owner) == ["rejected", *["waits for approval"] * 3]
    assert owner.asks(f"reject_job {second}")["also"] == [third]
    decisions = owner.asks(f"show_job {first}")["decisions"]
    assert [(each["kind"], each["reason"]) for each in decisions] == [
        ("approved", ""),
        ("rejected", "on second thoughts"),
    ]
    assert owner.asks(f"show_job {other}")["status"] == "waits for approval"


def test_a_rejection_withdraws_the_approval_of_every_job_like_it(owner, offer):
    approved, alike = offer(), offer(overrides={"lr": "0.5"})
    owner.says(f"approve_job {approved}")
    assert f"Now waiting for approval: {approved[:8]}." in owner.says(f"reject_job {alike}")
    assert statuses(owner) == ["waits for approval", "rejected"]
    owner.says(f"approve_job {approved}")
    assert statuses(owner) == ["queued", "rejected"]


def test_a_rejection_withdraws_an_approval_that_was_given_for_another_data_path(owner, offer):
    owner.configure(data="/srv/old")
    job = offer()
    owner.says(f"approve_job {job}")
    owner.configure(data="/srv/new")
    owner.says(f"reject_job {job}")
    owner.configure(data="/srv/old")
    offer()
    assert statuses(owner) == ["rejected", "waits for approval"]


def test_a_rejected_job_that_comes_again_is_pointed_out_also_with_a_small_change(owner, offer):
    def rejections(job):
        return [line for line in owner.says(f"show_job {job}").splitlines() if line.startswith("! Job ")]

    first = offer()
    owner.says(f"approve_job {first}")
    changed = offer({"task.py": b"rate = 1\n# harmless\n"})
    assert rejections(changed) == []
    owner.says(f"reject_job {first} it copies rows")
    for job, relation in ((offer(), "differs at most in numbers"), (changed, "with which it is compared")):
        [line] = rejections(job)
        assert line.startswith(f"! Job {first[:8]}, ")
        assert relation in line
        assert line.endswith(": it copies rows")


def test_an_approval_does_not_follow_the_data_to_another_path(owner, offer):
    owner.says(f"approve_job {offer()}")
    owner.configure(data="/srv/everything")
    assert statuses(owner) == ["waits for approval"]


def test_a_job_that_was_read_keeps_its_id_when_it_is_withdrawn(owner, offer):
    """So another job whose id begins the same cannot get the approval that was meant for it."""
    job = offer()
    owner.says(f"show_job {job}")
    WaitingJobs(owner.kit).remove(job)
    while offer({"task.py": b"other"})[0] != job[0]:
        pass
    assert "is the beginning of several jobs' ids" in owner.says(f"approve_job {job[0]}", 1)
    assert "files are not at this site" in owner.says(f"approve_job {job}", 1)


def test_files_that_are_not_the_signed_ones_are_neither_shown_nor_approved(owner, offer):
    job = offer()
    (bundle,) = owner.kit.glob("waiting/*/bundle")
    bundle.write_bytes(bundle.read_bytes().replace(b"rate = 1", b"rate = 2"))
    assert "files are not at this site" in owner.says(f"show_job {job} task.py", 1)
    assert "files are not at this site" in owner.says(f"approve_job {job}", 1)


@pytest.mark.parametrize("policy", [{"submitters": ["boss"]}, {"code": []}, {"code": "builtin"}])
def test_an_approval_does_not_override_the_policy(owner, offer, policy):
    job = offer()
    owner.configure(policy=policy)
    assert "its policy (" in owner.says(f"approve_job {job}", 1)
    assert statuses(owner) == ["refused"]


def test_a_jobs_files_are_saved_only_into_a_new_folder(owner, offer, tmp_path):
    line = f"show_job {offer()} --save {tmp_path / 'copy'}"
    owner.says(line)
    assert (tmp_path / "copy/job.yaml").read_bytes() == JOB_YAML
    assert "it is not empty" in owner.says(line, 1)


def test_a_damaged_or_newer_decision_is_named_and_the_other_jobs_are_still_listed(owner, offer):
    first, second = offer(), offer({"task.py": b""})
    owner.says(f"approve_job {first}")
    path = owner.kit / "decisions/jobs" / f"{first}.json"
    path.write_text(path.read_text().replace('"format": 1', '"format": 99'))
    text = owner.says("list_jobs")
    assert "has format 99" in text
    assert second[:8] in text


def test_decisions_go_to_the_state_folder_and_leave_the_kit_as_it_is(owner, tmp_path):
    (tmp_path / "state").mkdir()
    owner.configure(state=str(tmp_path / "state"))
    before = owner.project.files()
    assert owner.asks("drain --wait") == {"drained": True, "running": []}
    assert "The site is drained" in owner.says("list_jobs")
    assert (tmp_path / "state/decisions/drain.json").exists()
    owner.says("undrain")
    assert "The site is drained" not in owner.says("list_jobs")
    assert owner.project.files() == before


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write into another user's kit")
def test_root_leaves_no_file_that_the_daemon_could_not_read(owner):
    os.chown(owner.kit, 12345, 12345)
    assert "sudo -u" in owner.says("drain", 2)
    assert not (owner.kit / "decisions").exists()
