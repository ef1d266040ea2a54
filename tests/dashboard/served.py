"""A dashboard in its own process, and workspaces with made-up jobs for it to show."""

import http.client
import json
import signal
from contextlib import closing, contextmanager
from urllib.parse import urlsplit
from uuid import UUID

from ccwf.codec import encode
from ccwf.job.files.folder import WORKSPACE_MARKER
from ccwf.job_store.store import STORE, JobRecord, Store, StoredJob
from ccwf.protocol.events import JobFinished, RoundFinished, Status, WorkflowStarted
from ccwf.protocol.order import Order
from ccwf.supervision.commit_ledger import CommitLedger
from ccwf.trust.certificates import Signed, Signer
from ccwf.workflow.records import Round, Score
from tests.end_to_end.harness import PATIENCE, started

SITES = ("north", "south", "west")


class Served:
    def __init__(self, address):
        self.address = address
        self.host, self.path = urlsplit(address)[1:3]

    def ask(self, path, method="GET", **headers):
        with closing(http.client.HTTPConnection(self.host, timeout=PATIENCE)) as connection:
            connection.request(method, path, headers=headers)
            response = connection.getresponse()
            return response.status, response.headers, response.read().decode()

    def live(self, what):
        status, _, body = self.ask(f"{self.path}live/{what}")
        assert status == 200
        return json.loads(body)


@contextmanager
def served(place):
    """Ctrl-C must end it cleanly, and it must print its token only once."""
    with started("dashboard", place, "-v") as command:
        address = command.stdout.readline().strip()
        assert address, command.finish().err
        yield Served(address)
        command.send_signal(signal.SIGINT)
        command.finish()
    assert (command.returncode, command.out) == (0, ""), command.err
    assert "Traceback" not in command.err
    assert urlsplit(address).path.strip("/") not in command.err


def a_round(number):
    def scores(site, **seconds):
        return Score(100 * (site + 1), {"loss": (1 + site / 10) / (1 + number) ** 0.5}, seconds)

    trained = {name: scores(site, train=1 + (number + site) % 3, wait=0.5) for site, name in enumerate(SITES)}
    scored = {name: scores(site) for site, name in enumerate(SITES)}
    return RoundFinished("swarm", number, 4.0, Round(contributors=trained, scores=scored))


def made_up_job(workspace, number=0, rounds=0, status=Status.COMPLETED, certificate=b""):
    """Write a workspace whose job has had that many of its 10,000 rounds, and return the job's id."""
    order = Order(str(UUID(int=number)), f"run <b>{number}", "0" * 64, {}, SITES, quorum=3, seed=0, values={})
    signed = Signed(statement=encode(order), certificate=certificate, signature=b"")
    submitter = Signer("admin", "boss", "one", "project_admin")
    record = JobRecord(signed=signed, submitter=submitter, status=status, submitted=number, queued=number)
    events = [WorkflowStarted("swarm", "swarm", 0, 10_000), *map(a_round, range(rounds))]
    with closing(Store(workspace / "server" / STORE)) as store:
        store.save(StoredJob(order, record, CommitLedger()), events + [JobFinished(None, {})] * status.finished)
    (workspace / WORKSPACE_MARKER).touch()
    return order.job
