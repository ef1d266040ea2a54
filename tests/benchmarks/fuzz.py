"""Coverage-guided fuzzing of all that reads another participant's bytes. Any exception but a `ccwf.Error` is a find.

    pip install atheris
    python tests/benchmarks/fuzz.py decoders -max_total_time=60
    python tests/benchmarks/fuzz.py bundles -max_total_time=60

The other arguments are libFuzzer's. msgspec and cryptography are compiled code, which is run but gives no guidance.
"""

import sys
import tempfile
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np
import xxhash
from msgspec import Raw

with atheris.instrument_imports(include=["ccwf"]):
    from ccwf.codec import decode, encode
    from ccwf.errors import Error
    from ccwf.job.files.bundle import extract_bundle, files_of, make_bundle
    from ccwf.protocol import messages as protocol
    from ccwf.protocol import requests
    from ccwf.protocol.order import Order
    from ccwf.tensors.layout import Layout
    from ccwf.tensors.snapshot_file import read_snapshot
    from ccwf.trust.certificates import Authority, Root
    from ccwf.trust.credentials import make_credential
    from ccwf.trust.sealing import Keyring, Lane
    from ccwf.wire import peers
    from ccwf.wire import rpc as calls
    from ccwf.wire.reliable_stream import Segment
    from ccwf.workflow import value_codec as values
    from ccwf.workflow.records import Round, Score, StatusReport

JOB = str(uuid.UUID(int=1))
authority = Authority("fuzz")
root, admin = Root(authority.root), authority.issue("admin", "lead", role="lead")
sender, receiver = (make_credential(authority.issue("site", name), JOB, name) for name in "ab")
VALUE = values.freeze({"a": [1, 2**70, (np.ones(3), np.float32(1))], "b": None}, "the value")


def envelope(data):
    with suppress(Error):
        decode(data, protocol.Envelope[protocol.Up])
    segment = decode(data, protocol.Envelope[protocol.Down]).segment
    if segment and isinstance(segment.item, protocol.Deploy):
        root.verify(segment.item.order, Order)[1].check()


def request(data):
    body = decode(data, calls._RpcRequest | calls._RpcReply).body
    decode(memoryview(body), requests.FromAdmin | requests.FromSite | requests.Forget)


def sealed_header(data):
    Keyring(receiver, ["a"]).read(Lane.MESSAGES, "a", data).open(bytes(32))


def peer_message(data):
    item = decode(data, Segment[peers.Item]).item
    for attachment in getattr(item, "attachments", ()):
        Layout(attachment.tensors)


def value(data):
    builder = values._Builder(VALUE.models[0].copy(), needs_torch=False, models=VALUE.models)
    values._rebuild(values.unpack_body(data)[1], builder)


def stored_file(data):
    (scratch / "stored").write_bytes(data + xxhash.xxh3_128_digest(data))  # or nothing would get past the checksum
    values.thaw(read_snapshot(scratch / "stored"))


def bundle(data):
    if len(files_of(data)) < 8:
        with tempfile.TemporaryDirectory(dir=scratch) as home:
            target = Path(home, "a", "code")
            extract_bundle(data, target)
            assert all(path.is_relative_to(target) for path in Path(home).rglob("*") if path.is_file())


def seeds():
    order = admin.sign(Order(JOB, "job", "0" * 64, {"lr": "1"}, ("a", "b"), 2, 0, {"lr": [1]}))
    commit = protocol.Commit(1, 0, True, False, Round(contributors={"a": Score(1, {"loss": 1.0})}))
    for message in protocol.Deploy(order), protocol.Report(0, 1, StatusReport()), commit:
        yield envelope, encode(protocol.Envelope(JOB, 1, 1, Segment("data", 0, 1, 0, message)))
    for body in requests.Upload("0" * 64, 1, 0, b"."), requests.GetEvents(JOB, 0), requests.Present("1", 1):
        yield request, encode(calls._RpcRequest(1, Raw(encode(body))))
    yield sealed_header, Keyring(sender, ["b"]).pair("b", receiver.card).seal(Lane.MESSAGES, b"", b"")[0]
    message = peers.PeerMessage(1, "topic", b"", [peers.Attachment(VALUE.models[0].layout.tensors, 1)])
    yield peer_message, encode(Segment("data", 0, 1, 0, message))
    yield value, VALUE.body
    yield value, values.to_bytes([Score(1, {"loss": 1.0})], "a score")[0]
    yield value, encode((False, ["update", ["model", 0], ["score", {}]]))
    VALUE.write(scratch / "stored")
    yield stored_file, (scratch / "stored").read_bytes()[:-16]
    (scratch / "job" / "a").mkdir(parents=True)
    for name in "job.yaml", "a/é.py", "a/b":
        (scratch / "job" / name).write_text("text")
    yield bundle, make_bundle(scratch / "job").data


def run_one(data):
    if data:
        target = targets[data[0] % len(targets)]
        counts[target.__name__] += 1
        if counts.total() % 20_000 == 0:
            print(dict(counts), file=sys.stderr)
        with suppress(Error):
            target(data[1:])


if __name__ == "__main__":
    decoders = [envelope, request, sealed_header, peer_message, value, stored_file]
    targets, counts = {"decoders": decoders, "bundles": [bundle]}[sys.argv.pop(1)], Counter()
    scratch = Path(tempfile.mkdtemp(prefix="ccwf-fuzz-"))  # libFuzzer ends the process, so it stays, with any find
    (corpus := scratch / "corpus").mkdir()
    for number, (target, data) in enumerate(seeds()):
        if target in targets:
            (corpus / str(number)).write_bytes(bytes([targets.index(target)]) + data)
    atheris.Setup([*sys.argv, f"-artifact_prefix={scratch}/", str(corpus)], run_one)
    atheris.Fuzz()
