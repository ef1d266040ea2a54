"""The port for metrics, under clients that are slow or wrong, and a daemon that is stuck."""

import asyncio
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import ccwf
from ccwf.monitoring import endpoint
from ccwf.monitoring.endpoint import MAX_CLIENTS, open_endpoint
from ccwf.monitoring.exposition import as_metrics
from ccwf.monitoring.readings import take_reading
from ccwf.protocol.job_progress import MAX_SHOWN, JobProgress
from ccwf.wire.tcp import LOOPBACK, host_and_port
from tests.daemons.scraping import Metrics, get
from tests.end_to_end.harness import PATIENCE, ROOT
from tests.support.network import identity


def reading(jobs=()):
    site = SimpleNamespace(progress=SimpleNamespace(jobs=lambda: jobs), is_connected=True)
    return take_reading(site, SimpleNamespace(project="hearts", identity=identity("a")), ROOT)


def served(client, read=reading):
    """Call `client` with the address, in a thread, while the daemon's loop runs."""

    async def run():
        with open_endpoint(LOOPBACK, read) as address:
            return await asyncio.to_thread(client, address)

    return asyncio.run(run())


def connect(address):
    return socket.create_connection(host_and_port(address), PATIENCE)


def answer_to(address, data):
    with connect(address) as connection, connection.makefile("rb") as answer:
        try:
            connection.sendall(data)
            return answer.read()
        except ConnectionError:
            return b""


def test_health_fails_while_the_loop_is_stuck_and_passes_once_it_runs_again(monkeypatch):
    async def run():
        with open_endpoint(LOOPBACK, reading) as address:
            with monkeypatch.context() as patch:
                patch.setattr(endpoint, "STUCK_AFTER", 0.05)
                stuck = [get(address, path)[0] for path in ("/health", "/metrics")]  # which blocks this very loop
            return stuck, await asyncio.to_thread(get, address, "/health")

    assert asyncio.run(run()) == ([503, 503], (200, "ok\n"))


def test_a_reading_that_fails_is_logged_and_its_text_is_not_served(caplog):
    def read():
        raise RuntimeError("a secret")

    status, text = served(lambda address: get(address, "/health"), read)
    assert status == 500
    assert "secret" not in text
    assert "cannot take the daemon's metrics" in caplog.text


def test_wrong_requests_get_their_status_and_never_reach_the_daemon(caplog, capsys):
    readings = []

    def client(address):
        assert get(address, "/")[0] == get(address, "/../kit.json")[0] == 404
        assert get(address, "/metrics", "POST")[0] == 501
        assert answer_to(address, b"\x16\x03\x01\xff\r\n\r\n").count(b"Error code: 400") == 1
        assert answer_to(address, b"GET /".ljust(2**16 + 1, b"x")).startswith(b"HTTP/1.0 414 ")

    served(client, lambda: readings.append(1))
    assert readings == []
    assert caplog.text == capsys.readouterr().err == ""


def test_head_has_no_body_and_a_query_is_ignored():
    answer = served(lambda address: answer_to(address, b"HEAD /metrics?x=1 HTTP/1.0\r\n\r\n"))
    assert answer.startswith(b"HTTP/1.0 200 ")
    assert answer.endswith(b"\r\n\r\n")


def test_idle_clients_lock_nobody_out_and_only_so_many_are_kept():
    def client(address):
        with ExitStack() as stack:
            idle = [stack.enter_context(connect(address)) for _ in range(MAX_CLIENTS + 10)]
            idle[-1].sendall(b"GET /met")
            assert get(address, "/health")[0] == 200
            assert [connection.recv(1) for connection in idle[:10]] == [b""] * 10

    served(client)


def test_a_client_that_never_finishes_is_dropped(monkeypatch):
    monkeypatch.setattr(endpoint._Exchange, "timeout", 0.05)
    assert served(lambda address: answer_to(address, b"GET /metrics HTTP/1.1\r\n")) == b""


def test_requests_that_wait_together_share_one_reading(monkeypatch):
    readings = []
    asked = threading.Semaphore(0)
    result = Future.result
    monkeypatch.setattr(Future, "result", lambda future, *timeout: asked.release() or result(future, *timeout))

    async def run():
        with open_endpoint(LOOPBACK, lambda: readings.append(1) or reading()) as address, ExitStack() as stack:
            waiting = [stack.enter_context(connect(address)) for _ in range(20)]
            for connection in waiting:
                connection.sendall(b"GET /health HTTP/1.1\r\n\r\n")
                assert asked.acquire(timeout=PATIENCE)  # while this loop stands still
            return await asyncio.to_thread(lambda: {connection.recv(12) for connection in waiting})

    assert asyncio.run(run()) == {b"HTTP/1.0 200"}
    assert len(readings) == 1


def test_a_port_that_is_taken_is_a_clear_error():
    async def run():
        with open_endpoint(LOOPBACK, reading) as address, open_endpoint(address, reading):
            pass

    with pytest.raises(ccwf.Error, match=r"cannot listen for metrics on 127\.0\.0\.1:\d+: Address already in use"):
        asyncio.run(run())


def test_a_long_queue_makes_no_more_series_and_hides_no_other_job():
    queue = [JobProgress(str(number), "sweep", "queued") for number in range(10 * MAX_SHOWN)]
    metrics = Metrics(
        as_metrics(reading([*queue, JobProgress("last", "x", "waiting", 3, time.time() - 5000)])).decode()
    )
    assert sum(sample.name == "ccwf_job_state" for sample in metrics.samples) == MAX_SHOWN + 1
    assert metrics.value("job_seconds_since_commit", job_id="last") >= 5000


def test_a_jobs_name_stays_text():
    name = 'x"} 1\nccwf_server_connected{a="\\ é'
    metrics = Metrics(as_metrics(reading([JobProgress("id", name, "running", 3, 0)])).decode())
    assert metrics.value("job_round", job_name=name) == 3
    assert metrics.value("server_connected") == 1
