"""The site's record of what left: what it holds, how it survives, and how large it gets."""

import asyncio
import shutil
from pathlib import Path

import numpy as np
import pytest
import xxhash
from msgspec import structs

import ccwf
from ccwf.controllers.cyclic import Cyclic
from ccwf.controllers.swarm import Swarm
from ccwf.gate import repeats
from ccwf.gate.control_gate import ControlGate
from ccwf.gate.descriptions import describe_control_message
from ccwf.gate.record import NO_JOB, SentRecord, read_entries, recorded_jobs
from ccwf.gate.repeats import RepeatCounter
from ccwf.gate.request_gate import RequestGate
from ccwf.gate.totals import SentTotals
from ccwf.protocol import requests
from ccwf.protocol.events import Warned
from ccwf.protocol.messages import Closed, Commit, Died, Report
from ccwf.protocol.pieces import in_pieces
from ccwf.protocol.policy import SiteRules
from ccwf.workflow.records import Evaluations, Score, StatusReport
from tests.support.federation import run_job
from tests.support.network import JOB

SIZE = 50_000  # float32 values, too many to ride in a message
FORMAT_1 = (
    b'\n{"format":1,"time":1.5,"to":"b","kind":"update","bytes":90,"digest":"xxh128:00","workflow":"swarm","round":3,'
    b'"about":"x","scores":[{"examples":12,"metrics":{"loss":null}}]}'
    b'\n{"format":1,"time":2.5,"to":"server","kind":"logged values","bytes":10,"count":0,"logged":[["lr",0.5,7]]}'
)


def large(ctx):
    return {"w": np.zeros(SIZE, np.float32)}


def train(weights, ctx):
    ctx.log("loss", 0.25, step=ctx.round)
    rank = ctx.sites.index(ctx.site) + 1
    return ccwf.Result(weights={"w": weights["w"] + rank}, examples=10 * rank, metrics={"accuracy": rank / 4})


@pytest.fixture
def record(tmp_path):
    return SentRecord(tmp_path / "sent", durable=False)


def heartbeat(progress=0):
    return describe_control_message(Report(0, 1, StatusReport(progress, "training", 3, progress)), "a")


def test_an_update_is_recorded_with_its_receiver_figures_size_and_the_digest_of_its_tensors():
    sent = run_job(Swarm(aggr_clients=["a"], num_rounds=1), model=large, train=train, records=True).sent
    message, tensors = [entry for entry in sent["b"] if entry.kind == "update"]
    assert (message.to, message.workflow, message.round) == ("a", "swarm", 0)
    assert [(score.examples, score.metrics) for score in message.scores] == [(20, {"accuracy": 0.5})]
    assert tensors.bytes == 4 * SIZE
    assert tensors.digest == f"xxh128:{xxhash.xxh3_128_hexdigest(np.full(SIZE, 2, np.float32).tobytes())}"
    assert [entry.logged for entry in sent["b"] if entry.kind == "logged values"] == [[("loss", 0.25, 0)]]
    [commit] = [entry for entry in sent["a"] if entry.kind == "round record"]
    assert [(score.of, score.examples) for score in commit.scores] == [("update", 10)]
    assert not [entry for entry in sent["a"] if entry.kind == "update"]  # its own has not left


def test_in_cyclic_the_figures_of_training_are_not_taken_for_scores():
    sent = run_job(Cyclic(num_rounds=1), model=large, train=train, records=True).sent
    assert {name.source for name in SentTotals.of(sent["a"]).figures} == {"update", "logged"}


def test_each_site_has_recorded_no_less_than_it_has_sent_at_every_moment():
    async def story(federation):
        sent = dict.fromkeys(federation.job.sites, 0)

        def watch(frame):
            if len(frame.body) > SIZE:
                sent[frame.sender] += len(frame.body)
                entries = read_entries(federation.directory / frame.sender / "sent", JOB)
                checks.append(sum(entry.bytes for entry in entries) >= sent[frame.sender])
            return [frame]

        federation.network.tamper = watch

    checks = []
    run_job(Swarm(num_rounds=3), model=large, train=train, records=True, story=story)
    assert len(checks) > 10 and all(checks)


def test_when_the_record_cannot_be_written_nothing_more_leaves_and_the_job_says_why():
    frames = []

    async def story(federation):
        await federation.committed(0)
        folder = federation.directory / "b" / "sent"
        shutil.move(folder, folder.with_name("kept"))
        folder.write_text("a file in the folder's place")
        federation.network.tamper = lambda frame: frames.append(frame) or [frame]
        await federation.until(lambda: federation.over)
        folder.unlink()
        shutil.move(folder.with_name("kept"), folder)

    outcome = run_job(Swarm(num_rounds=9), model=large, train=train, records=True, story=story)
    assert outcome.error["site"] == "b"
    assert "cannot write its record of what leaves (Not a directory)" in outcome.error["message"]
    assert not [frame for frame in frames if frame.sender == "b" and len(frame.body) > SIZE]


def test_without_its_record_a_site_hands_out_no_log_but_still_shows_its_free_disk(record):
    record.folder.write_text("")
    control = ControlGate("a", record, knows=lambda job: True)
    gate = RequestGate(
        "a", None, control, lambda: SiteRules(share_logs=True), None, lambda job: False, lambda job: False, None
    )

    async def reply(request, reader):
        return "the reply"

    with pytest.raises(ccwf.Error, match="cannot write its record"):
        asyncio.run(gate.answer(requests.GetLog("a", JOB), reply))
    assert asyncio.run(gate.answer(requests.GetMachine("a"), reply)) == "the reply"
    assert isinstance(control.to_server(JOB, Commit(1, 0, True, False)), Died)
    assert control.to_server(JOB, Closed()) == Closed()


def test_a_torn_line_spoils_no_other(record):
    record.add(JOB, heartbeat())
    path = record.folder / f"{JOB}.jsonl"
    whole = path.read_bytes()
    for cut in range(2, len(whole)):
        path.write_bytes(whole + whole[:cut])
        record.add(JOB, heartbeat())
        assert [entry and entry.about for entry in read_entries(record.folder, JOB)] == ["training", None, "training"]


def test_format_1_is_read_and_a_later_one_is_refused(tmp_path):
    (tmp_path / f"{JOB}.jsonl").write_bytes(FORMAT_1)
    totals = SentTotals.of(read_entries(tmp_path, JOB))
    assert totals.bytes_by_kind() == {"update": 90, "logged values": 10}
    assert {name[1:]: figure.latest for name, figure in totals.figures.items()} == {
        ("update", "examples"): 12,
        ("update", "loss"): None,
        ("logged", "lr"): 0.5,
    }
    (tmp_path / f"{JOB}.jsonl").write_bytes(FORMAT_1 + b'\n{"format":2}')
    with pytest.raises(ccwf.Error, match=r"has format 2.*Upgrade"):
        list(read_entries(tmp_path, JOB))


def test_a_week_of_heartbeats_takes_under_half_a_megabyte_and_every_one_is_counted(record):
    now = 0
    counter = RepeatCounter(record, lambda: now)
    beats = range(0, 7 * 86400, 18)  # as often as they come by default
    for now in beats:
        counter.add(JOB, heartbeat(now), "training")
    counter.flush()
    assert (record.folder / f"{JOB}.jsonl").stat().st_size < 500_000
    assert sum(entry.count for entry in read_entries(record.folder, JOB)) == len(beats)


def test_repeats_have_the_time_of_the_last_one_however_late_they_are_written(record):
    counter = RepeatCounter(record)
    for time in (1, 2, 3):
        counter.add(JOB, structs.replace(heartbeat(), time=time), "training")
    counter.flush()
    assert [(entry.time, entry.count) for entry in read_entries(record.folder, JOB)] == [(1, 1), (3, 2)]


def test_the_daemons_errors_name_a_file_without_the_path_to_its_kit_or_state(record):
    control = ControlGate("a", record, knows=lambda job: True, private=[Path("/srv/a"), Path("/srv/a state")])
    gate = RequestGate("a", None, control, SiteRules, None, lambda job: False, lambda job: False, None)
    text, said = "/srv/a/settings.yaml and /srv/a state/jobs/J/job.json", "settings.yaml and jobs/J/job.json"

    async def fail(request, reader):
        raise ccwf.ConfigError(text)

    async def refuse(request, reader):
        return requests.Readiness("refused", text)

    assert control.to_server(JOB, Died(text)).reason == said
    assert asyncio.run(gate.answer(requests.GetMachine("a"), refuse)).reason == said
    with pytest.raises(ccwf.Error, match=f"^{said}$"):
        asyncio.run(gate.answer(requests.GetMachine("a"), fail))


def test_a_warning_about_another_site_is_recorded_with_its_name():
    said = [describe_control_message(Warned(site, "swarm", 0, "it had none"), "a").about for site in ("a", "b", None)]
    assert said == ["it had none", "b: it had none", "it had none"]


def test_a_flood_of_requests_neither_erases_nor_swells_the_record(record):
    control = ControlGate("a", record, knows=lambda job: job == JOB)
    gate = RequestGate("a", None, control, SiteRules, None, lambda job: False, lambda job: False, None)
    control.to_server(JOB, Commit(1, 0, True, False))
    before = (record.folder / f"{JOB}.jsonl").read_bytes()
    floods = repeats.MAX_REMEMBERED + 1

    async def reply(request, reader):
        return {"load": id(request)}

    async def flood():
        for number in range(floods):
            control.to_server(JOB, Report(0, 1, StatusReport(number, "training", 0, number)))
            await gate.answer(requests.GetMachine("a"), reply)
            with pytest.raises(ccwf.NotAuthorized):
                await gate.answer(requests.GetLog("a", f"{number + 1:036}"), reply)

    asyncio.run(flood())
    control.flush()
    assert recorded_jobs(record.folder) == [JOB, NO_JOB]
    assert (record.folder / f"{JOB}.jsonl").read_bytes().startswith(before)
    assert [entry.count for entry in read_entries(record.folder, JOB)] == [1, 1, floods - 1]
    assert [entry.count for entry in read_entries(record.folder, NO_JOB)] == [1, 1, floods - 1, floods - 1]


def test_the_figures_of_a_commit_that_leaves_in_pieces_are_recorded(record):
    others = {f"site-{number}": {"last": Score(5, {"m" * 2000: 1.0})} for number in range(600)}
    commit = Commit(1, 0, False, True, evaluations=Evaluations(others | {"a": {"last": Score(12, {"auc": 0.5})}}))
    gate = ControlGate("a", record, knows=lambda job: True)
    for piece in in_pieces(commit):
        assert gate.to_server(JOB, piece) is piece
    first, last = read_entries(record.folder, JOB)
    assert first.bytes > 2**20
    assert [(score.of, score.examples, score.metrics) for score in last.scores] == [("last", 12, {"auc": 0.5})]
