"""A new kind of message, or a new place that sends, fails here until it is made to pass the gate."""

import ast
import asyncio
import re
from collections import Counter
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
from msgspec import Struct

import ccwf
from ccwf.gate import kinds
from ccwf.gate.control_gate import ControlGate
from ccwf.gate.record import SentRecord
from ccwf.gate.request_gate import RequestGate
from ccwf.protocol import messages, requests
from ccwf.protocol.policy import ALLOW_ALL
from ccwf.wire import peers, transfer

SOURCE = Path(ccwf.__file__).parent
AT_A_SITE = ("site", "gate", "runtime", "process", "storage", "owner", "workflow")
UNDER_THE_GATE = ("wire/peers.py", "wire/transfer.py", "wire/memory_peers.py")
SENDING = re.compile(r"send(all|to|msg|_multipart)?|ask|_?transmit")
ABOVE_THE_GATE = re.compile(r"(self\._)?(messenger|engine|gate|request_gate)")
WITHIN_THE_MACHINE = re.compile(r"pipe|status|ours|self\.(socket|_connection)")  # of the package `process`

# Every use of something that sends, with how often a file has it, and why it is no way round the gate.
PLACES = {
    "gate/peer_gate.py: self._peers.send": (1, "the gate itself"),
    "runtime/sums/summer.py: messages.send": (4, "a SumMessages, which sends by the Messenger"),
    "workflow/pooling/ranks.py: self._steps.send": (1, "a generator, which is given a total"),
    "site/daemon.py: self._control.send": (1, "takes the envelopes of SiteJobStreams"),
    "site/daemon.py: self._bulk.send": (1, "takes the frames of Rpc, whose replies are RequestGate.answer's"),
    "site/daemon.py: self._rpc.ask": (1, "is given what RequestGate.ask returns"),
    "site/job_streams.py: super().send": (1, "is given what ControlGate.to_server returns"),
    "site/job_streams.py: self._transmit": (3, "segments of a _GatedStream, and the word that a session is unknown"),
    "site/job_streams.py: session.stream.send": (1, "a _GatedStream"),
    "site/job_streams.py: stream.send": (1, "a _GatedStream"),
    "site/running_jobs.py: self._streams.send": (1, "a _GatedStream"),
    "site/running_jobs.py: stream.send": (5, "a _GatedStream"),
    "wire/peers.py: self._stream(pair).send": (2, "a message that its witness has seen, and an Invitation"),
    "wire/peers.py: stream.send": (1, "a Release"),
    "wire/peers.py: self._transmit": (1, "segments of those streams"),
    "wire/peers.py: self._lanes.send": (1, "the same, sealed"),
    "wire/transfer.py: self._lanes.send": (1, "a Label, and a chunk that its witness has seen"),
}
NETWORK_LIBRARIES = {"zmq", "websockets", "python_socks", "http", "ssl", "requests", "smtplib", "urllib.request"}


def modules():
    paths = [path for package in AT_A_SITE for path in (SOURCE / package).rglob("*.py")]
    return {str(path.relative_to(SOURCE)): path.read_text() for path in [*paths, *map(SOURCE.joinpath, UNDER_THE_GATE)]}


def places_that_send(sources):
    found = Counter()
    for name, text in sources.items():
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Attribute) and SENDING.fullmatch(node.attr):
                receiver = ast.unparse(node.value)
                local = name.startswith("process/") and WITHIN_THE_MACHINE.fullmatch(receiver)
                if not local and not ABOVE_THE_GATE.fullmatch(receiver):
                    found[f"{name}: {ast.unparse(node)}"] += 1
    return dict(found)


def test_every_place_that_sends_is_known_to_be_behind_the_gate():
    assert places_that_send(modules()) == {place: count for place, (count, _) in PLACES.items()}


@pytest.mark.parametrize(
    ("name", "line"), [("site/daemon.py", "self._bulk.send([rows])"), ("runtime/role.py", "self._peers.send(*rows)")]
)
def test_a_planted_place_is_found(name, line):
    source = modules()[name]
    assert places_that_send({name: f"{source}\n{line}"}) != places_that_send({name: source})


def test_a_site_reaches_the_network_only_through_the_package_wire():
    importers = set()
    for name, text in modules().items():
        for node in ast.walk(ast.parse(text)):
            imported = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            imported += [node.module] if isinstance(node, ast.ImportFrom) and not node.level else []
            if any(each in NETWORK_LIBRARIES or each.partition(".")[0] in NETWORK_LIBRARIES for each in imported):
                importers.add(name)
    assert importers <= {"site/daemon.py"}  # for the type of ZeroMQ's context


@pytest.mark.parametrize(
    ("union", "table"),
    [(messages.Up, kinds.TO_SERVER), (requests.FromSite, kinds.ASKED), (requests.ToSite, kinds.REPLY_TO)],
)
def test_every_message_that_a_site_can_send_has_its_kind(union, table):
    assert set(get_args(union)) == set(table)


def test_a_reply_counts_as_empty_only_if_it_is():
    assert {request for request, kind in kinds.REPLY_TO.items() if kind} == requests.RETURNS.keys() & kinds.REPLY_TO


def test_peers_exchange_nothing_but_what_a_witness_sees_and_the_transports_own_signals():
    assert set(get_args(peers.Item)) == {peers.PeerMessage, peers.Release, peers.Invitation}
    assert get_args(get_type_hints(transfer.Label)["kind"]) == ("pull", "chunk", "probe", "echo")


def test_a_message_with_no_kind_does_not_pass(tmp_path):
    class Rows(Struct):
        pass

    async def reply(request, reader):
        return "rows"

    control = ControlGate("a", SentRecord(tmp_path, durable=False), knows=lambda job: True)
    gate = RequestGate("a", None, control, lambda: ALLOW_ALL, None, None, None, None)
    for send in (lambda: control.to_server("job", Rows()), lambda: gate.ask(Rows())):
        with pytest.raises(ccwf.Error, match="does not know Rows"):
            send()
    with pytest.raises(ccwf.Error, match="does not know Rows"):
        asyncio.run(gate.answer(Rows(), reply))
