"""What those who are not in a job can do to it and learn of it: strangers, another site, another admin, the server."""

import base64
import random
import socket
import sqlite3
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
import zmq
from msgspec import Raw

import ccwf
from ccwf.codec import encode
from ccwf.errors import NotAuthorized
from ccwf.protocol import messages as p
from ccwf.protocol import requests as r
from ccwf.trust.certificates import CurveKeys
from ccwf.trust.credentials import download_scope, make_credential
from ccwf.wire.releases import VERSION
from ccwf.wire.reliable_stream import Segment
from ccwf.wire.rpc import _RpcRequest
from ccwf.wire.sockets import MAX_FRAME
from ccwf.workflow.records import StatusReport
from tests.deployment.cluster import Cluster
from tests.deployment.hands import Caller, Held, refusals
from tests.end_to_end import plain, toy
from tests.end_to_end.harness import COMPLETED, PATIENCE, files_in, write_job

SITES = ["north", "south"]
SESSION = 1 << 32  # a job's first


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """west has no daemon: the tests speak with its keys. There are no direct lanes, so the relay carries all."""
    with Cluster(tmp_path_factory.mktemp("outsiders")) as cluster:
        yield cluster.start("hub", *SITES)


@pytest.fixture(scope="module")
def boss(cluster):
    return cluster.connect()


def expected(rounds):
    return plain.swarm(toy.train, toy.initial_model(ccwf.Context(params={"size": toy.BIG})), SITES, rounds)


def test_a_site_that_shows_keys_in_anothers_name_is_refused_and_audited(cluster, boss, tmp_path):
    with Caller(cluster, "west", "site", "control") as control, Caller(cluster, "west", "site", "calls") as calls:
        assert calls.ask(r.Present("1", 1)) is None
        with ThreadPoolExecutor(1) as pool:
            submitting = pool.submit(boss.submit_job, write_job(tmp_path, sites=["north", "west"]))
            calls.accept_offer()
        job = submitting.result()
        session = control.receive(p.Envelope[p.Down]).session
        for number, message in enumerate([p.Joined(make_credential(control.identity, job, "north").card), p.Died("")]):
            control.send(p.Envelope(job, session, 1, Segment("data", number, number + 1, 0, message)))
        control.send(p.Envelope(job, session, 1, Segment("data", 2, 3, 0, p.Closed())))
        assert boss.wait_for_job(job).status == "FINISHED:FAILED_TO_RUN"
    assert boss.get_job_meta(job)["error"]["site"] == "west"
    outcomes = [entry["outcome"] for entry in boss.get_audit_trail() if entry["who"] == "west"]
    assert any("given as west's are not its own" in outcome for outcome in outcomes)


def test_a_member_cannot_abort_and_an_outsider_gets_no_code_or_model(cluster, boss, tmp_path):
    with Held(tmp_path) as held, Caller(cluster, "west", "site", "calls") as west:
        job = boss.submit_job(held.folder)
        held.entered.wait(2)
        with pytest.raises(NotAuthorized):
            cluster.connect("member").abort_job(job)
        assert west.ask(r.ReadBundle(job, 0))[0] == "denied"
        held.release()
        assert boss.wait_for_job(job).status == COMPLETED
        card = make_credential(west.identity, download_scope(job), "west").card
        assert "malformed" in west.ask(r.ReadModel("north", job, card, "last", 0))[1]
    for name, keys_of in (("other-lead", "other-lead"), ("boss", "west")):  # the server refuses one, the site the other
        with Caller(cluster, name, "admin", "calls model") as admin:
            own = make_credential(admin.identity, download_scope(job), name).card
            assert admin.ask(r.ReadModel("north", job, own if keys_of == name else card, "last", 0))[0] == "denied"
    assert set(refusals(boss)) >= {
        ("member", "abort", job),
        ("west", "read a bundle", job),
        ("west", "send a request", ""),
        ("other-lead", "download a model", f"{job} north last"),
        ("boss", "download a model", f"{job} north last"),
    }


def spoil(chance, message):
    """The message, damaged in one of the ways that trouble decoders, or else whole."""
    at, depth = chance.randrange(len(message)), chance.choice([100, 2000, 100_000])
    return chance.choice(
        [
            message,
            message[:at],
            message[:at] + chance.randbytes(1) + message[at + 1 :],
            message[:at] + chance.choice([b"\x91", b"\x81\xa1x"]) * depth + b"\xc0" + message[at + 1 :],
            message[:at] + chance.choice([b"\xdd", b"\xdf", b"\xc6", b"\xdb", b"\xc9"]) + b"\xff" * 4 + message[at:],
            bytes([message[0] + 1]) + message[1:] + b"\xa1x" + b"\x91" * depth + b"\xc0",  # in a field that is skipped
            chance.randbytes(chance.randrange(300)),
        ]
    )


def pester(cluster, job, chance):
    def call(request):
        return encode(_RpcRequest(chance.getrandbits(60), Raw(encode(request))))

    for _ in range(5):
        with socket.create_connection(("127.0.0.1", cluster.port)) as stranger, suppress(ConnectionError):
            greeting = (
                b"\xff" + bytes(8) + b"\x7f\x03\x01" + chance.choice([b"NULL", b"PLAIN", b"CURVE"]).ljust(52, b"\0")
            )
            stranger.sendall(chance.choice([b"", greeting]) + chance.randbytes(5000))
    with Caller(cluster, "boss", "admin", keys=CurveKeys.generate()) as stranger:
        with suppress(zmq.Again):
            stranger.socket.send(f"H{VERSION} calls x".encode(), zmq.DONTWAIT)
            stranger.socket.send(b"D" + call(r.Abort(job)), zmq.DONTWAIT)
        assert stranger.ended.poll(PATIENCE * 1000)
    reports = [p.Died("gone"), p.Report(0, 1, StatusReport(error="no")), p.Commit(1, 1, True, True), p.Closed()]
    envelopes = [encode(p.Envelope(job, SESSION, 1, Segment("data", 0, 1, 0, up))) for up in reports]
    asks = [r.Abort(job), r.Delete(job), r.SetDisabled("north", True), r.Shutdown("south"), r.ReadBundle(job, 0)]
    asks += [r.GetLog("north", "../.."), r.GetEvents(job, 2**62), r.Upload("0" * 64, 2**62, 0, b""), r.Forget(job)]
    for name, kind, channel, messages in [
        ("west", "site", "control", [*envelopes, encode(p.Envelope(str(uuid.UUID(int=0)), 0, 0, None))]),
        ("west", "site", "calls", list(map(call, asks))),
        ("other-lead", "admin", "calls noise", list(map(call, asks))),
    ]:
        with Caller(cluster, name, kind, channel) as member:
            for _ in range(600):
                more = [chance.randbytes(9)] * chance.choice([0, 0, 0, 2, 50])
                member.socket.send_multipart([b"D" + spoil(chance, chance.choice(messages)), *more])
            member.socket.send(b"")
            member.flush()
            for other in ("messages", "bulk"):
                member.socket.send(f"H{VERSION} {other}".encode())
                member.socket.send_multipart([b"Dnorth", chance.randbytes(40), chance.randbytes(40)])
            member.socket.send(bytes(MAX_FRAME + 1))
            assert member.ended.poll(PATIENCE * 1000)


def test_malformed_oversized_nested_and_unauthenticated_messages_leave_a_running_job_unharmed(cluster, boss, tmp_path):
    chance = random.Random(0)
    with Held(tmp_path, rounds=20, held_round=1, size=toy.BIG) as held:
        job = boss.submit_job(held.folder)
        held.entered.wait(2)
        pester(cluster, job, chance)
        held.release()
        pester(cluster, job, chance)  # now with models on their way
        result = boss.wait_for_job(job)
    assert (result.status, result.events) == (COMPLETED, [])
    plain.assert_same(boss.download_job_result(job, tmp_path / "out").model(), expected(20).models[-1])
    assert boss.get_connected_client_list() == SITES
    assert not any("Traceback" in line for daemon in cluster.daemons.values() for line in daemon.lines)
    assert any("unknown key" in who for who, _, _ in refusals(boss))


def test_the_server_keeps_no_weights_of_a_sealed_job_or_its_download(cluster, boss, tmp_path):
    workflows = [{"use": "swarm", "num_rounds": 2, "key_metric": "rising"}, {"use": "cross_site_eval"}]
    job = boss.submit_job(write_job(tmp_path, "", workflows, {"size": toy.BIG}))
    assert boss.wait_for_job(job).status == COMPLETED
    history = expected(2)
    plain.assert_same(boss.download_job_result(job, tmp_path / "out").model("best"), history.models[-1])

    def traces(weights, haystack):
        data = weights["w"].tobytes()
        samples = [data[at : at + 15] for at in range(0, len(data) - 15, 40_000)]
        return sum(form(sample) in haystack for sample in samples for form in (bytes, base64.b64encode, _hex))

    with closing(sqlite3.connect(cluster.kits / "hub" / "jobs.db")) as store:
        rows = "\n".join(store.iterdump()).lower()
    server = b"".join(files_in(cluster.kits / "hub").values()) + "".join([rows, *cluster.daemons["hub"].lines]).encode()
    models = [*history.models, *(update for round in history.updates for update in round.values())]
    models.append(toy.initial_model(ccwf.Context(params={"size": toy.BIG})))
    assert job.encode() in server
    assert [traces(model, server) for model in models] == [0] * len(models)
    assert traces(history.models[-1], b"".join(files_in(cluster.kits / "north" / "jobs" / job).values())) == 40


def _hex(data):
    return data.hex().encode()
