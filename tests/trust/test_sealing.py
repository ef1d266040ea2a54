import pytest
from msgspec import structs

from ccwf.codec import decode, encode
from ccwf.errors import ProtocolError
from ccwf.protocol.order import Order
from ccwf.trust.certificates import Authority, Root
from ccwf.trust.credentials import Card, make_credential, process_id
from ccwf.trust.sealing import Header, Keyring, Lane, StaleFrame
from tests.support.network import AUTHORITY, JOB, identity

SECRET = b"the weights of the model"


class Process:
    def __init__(self, site, signer=None, job=JOB):
        self.credential = make_credential(signer or identity(site), job, site)
        self.site, self.card = site, self.credential.card
        self.keyring = Keyring(self.credential, {"a", "b", "c", "server"})

    def seal(self, to, lane=Lane.RELAY, hidden=True):
        header, body = self.keyring.pair(to.site, to.card).seal(lane, b"label", SECRET, hidden)
        return header, bytes(body)

    def open(self, sender, header, body, lane=Lane.RELAY):
        return bytes(self.keyring.read(lane, sender, header).open(body))


@pytest.fixture
def abc():
    return Process("a"), Process("b"), Process("c")


def edited(header, **fields):
    return encode(structs.replace(decode(header, Header), **fields))


def test_only_a_hidden_frame_is_unreadable_and_no_two_are_alike(abc):
    a, b, _ = abc
    frames = [a.seal(b), a.seal(b), a.seal(b, Lane.DIAL), a.seal(b, hidden=False)]
    assert [SECRET in header + body for header, body in frames] == [False, False, False, True]
    assert len({body[: len(SECRET)] for _, body in frames}) == 4
    assert [b.open("a", *frames[index]) for index in (0, 1, 3)] == [SECRET] * 3


def test_a_third_sites_keys_open_nothing(abc):
    a, b, c = abc
    header, body = a.seal(b)
    readdressed = edited(header, receiver=process_id(c.card))
    with pytest.raises(ProtocolError, match="forged"):
        c.open("a", readdressed, body)
    assert c.open("a", *a.seal(c)) == SECRET
    with pytest.raises(ProtocolError, match="altered"):  # nor does the key that it shares with the sender
        c.open("a", edited(readdressed, counter=5), body)


@pytest.mark.parametrize("hidden", [True, False])
def test_no_byte_of_a_frame_can_be_altered(abc, hidden):
    a, b, _ = abc
    b.open("a", *a.seal(b))
    a.open("b", *b.seal(a))
    header, body = a.seal(b, hidden=hidden)
    for index in range(len(header + body)):
        changed = bytearray(header + body)
        changed[index] ^= 1
        with pytest.raises(ProtocolError):
            b.open("a", bytes(changed[: len(header)]), bytes(changed[len(header) :]))
    assert b.open("a", header, body) == SECRET, "and forgeries do not spoil the real frame"


def test_a_replay_is_dropped_even_with_its_key_offer(abc):
    a, b, _ = abc
    frame = a.seal(b)
    assert decode(frame[0], Header).offer is not None
    b.open("a", *frame)
    with pytest.raises(StaleFrame):
        b.open("a", *frame)


def test_a_frame_is_bound_to_its_lane_direction_sender_and_process(abc):
    a, b, _ = abc
    header, body = a.seal(b)
    a.open("b", *b.seal(a))
    mirrored = edited(header, sender=process_id(b.card), receiver=process_id(a.card), offer=None, counter=2)
    restarted = Process("b")
    for attempt in (
        lambda: b.open("a", header, body, Lane.LISTEN),
        lambda: b.open("c", header, body),
        lambda: a.open("b", mirrored, body),
        lambda: restarted.open("a", header, body),
        lambda: restarted.open("a", edited(header, receiver=process_id(restarted.card)), body),
    ):
        with pytest.raises(ProtocolError):
            attempt()


@pytest.mark.parametrize(
    "impostor",
    [
        lambda: Process("b", signer=identity("server")),
        lambda: Process("b", signer=identity("c")),
        lambda: Process("b", signer=AUTHORITY.issue("admin", "b")),
        lambda: Process("b", signer=Authority("another").issue("site", "b")),
        lambda: Process("b", job="another job"),
        lambda: Process("server", signer=identity("c")),
        lambda: Process("outsider"),
    ],
)
def test_nothing_is_sealed_to_keys_that_the_site_itself_did_not_sign_for_this_job(impostor):
    with pytest.raises(ProtocolError):
        Process("a").seal(impostor())


def test_a_signature_holds_for_one_kind_of_statement_and_a_valid_certificate():
    card = Process("a").card
    assert Root(AUTHORITY.root).verify(card, Card)[0][:2] == ("site", "a")
    with pytest.raises(ProtocolError, match="signature"):
        Root(AUTHORITY.root).verify(card, Order)
