import pytest

from ccwf.gate.record import NO_JOB, SentEntry, SentRecord, SentScore

JOB = "12345678-0000-8000-8000-000000000000"
OTHER = "12ffffff-0000-8000-8000-000000000000"


def entry(**fields):
    return SentEntry(**{"format": 1, "time": 1e9, "to": "b", "kind": "update", "bytes": 1024} | fields)


@pytest.fixture
def record(owner):
    return SentRecord(owner.kit / "sent", durable=False)


def test_a_site_that_has_sent_nothing_says_so(owner):
    assert "Nothing has left" in owner.says("show_sent")
    assert owner.asks("show_sent") == []


def test_a_long_job_fits_a_screen_and_is_whole_in_json(owner, record):
    for round in range(1000):
        scores = [SentScore(40, {"accuracy": round / 1000})]
        record.add(JOB, entry(workflow="swarm", round=round, digest="xxh128:abcdef", scores=scores))
    lines = owner.says("show_sent 1234").splitlines()
    assert len(lines) < 10
    words = [line.split() for line in lines]
    assert ["update", "b", "1,000", "1,000.0", "KiB"] in [line[:5] for line in words]
    assert ["swarm", "update", "accuracy", "1,000", "0.9990", "0", "0.9990"] in words
    entries = owner.asks("show_sent 1234")
    assert [each["round"] for each in entries] == list(range(1000))
    assert entries[5] == {
        "job": JOB,
        "time": 1e9,
        "to": "b",
        "kind": "update",
        "bytes": 1024,
        "count": 1,
        "digest": "xxh128:abcdef",
        "workflow": "swarm",
        "round": 5,
        "about": "",
        "scores": [{"examples": 40, "metrics": {"accuracy": 0.005}, "of": ""}],
        "logged": [],
    }
    assert len(owner.says("show_sent 1234 --all").splitlines()) == 1000


def test_without_a_job_each_has_a_row(owner, record):
    for job in (JOB, OTHER, NO_JOB):
        record.add(job, entry())
    assert [line.split()[0] for line in owner.says("show_sent").splitlines()[1:4]] == [JOB[:8], OTHER[:8], NO_JOB]
    assert [each["job"] for each in owner.asks("show_sent")] == [JOB, OTHER, None]
    assert "more than one" in owner.says("show_sent 12", code=1)
    assert "no job" in owner.says("show_sent 9", code=1)


@pytest.mark.parametrize("options", ["", "--all"])
def test_a_jobs_text_cannot_drive_the_terminal_and_a_damaged_line_is_named(owner, record, options):
    record.add(JOB, entry(kind="error", to="\x1b[2J", about="\x1b[2J\nforged", logged=[("\x1b[2J", None, None)]))
    with (record.folder / f"{JOB}.jsonl").open("ab") as file:
        file.write(b'\n{"format":1,"ti\xff')
    output = owner.says(f"show_sent {JOB} {options}")
    assert "\nforged" not in output
    assert "1 line" in output and "damaged" in output


def test_a_record_that_cannot_be_read_is_not_taken_for_an_empty_one(owner):
    (owner.kit / "sent").write_text("a file in the folder's place")
    assert "cannot read" in owner.says("show_sent", code=1)


def test_a_file_that_a_full_disk_has_left_empty_shows_no_made_up_time(owner):
    (owner.kit / "sent").mkdir()
    (owner.kit / "sent" / f"{JOB}.jsonl").touch()
    assert "Nothing of this job has left" in owner.says(f"show_sent {JOB}")
    assert owner.says("show_sent").splitlines()[1].split() == [JOB[:8], "-", "-", "0", "B", "-"]
