import time

import pytest

from ccwf.errors import ProtocolError
from ccwf.trust.certificates import Authority, Identity, Root, Signer, Statement, day, new_key


class Note(Statement, frozen=True):
    purpose = "Note"

    text: str


def test_a_signature_tells_kind_name_org_and_role_whatever_they_hold():
    authority = Authority("p", days=10)
    identity = authority.issue("admin", "lead@example.org", "Zürich:project_admin", "member")
    signer, _ = Root(authority.root).verify(identity.sign(Note("x")), Note)
    assert signer == identity.signer == ("admin", "lead@example.org", "Zürich:project_admin", "member")
    assert identity.expires == pytest.approx(time.time() + 10 * 86400, abs=60)


def test_an_expired_certificate_is_named_with_its_date_and_passes_only_on_request():
    authority, key = Authority("p"), new_key()
    identity = Identity("a", authority.certify(Signer("site", "a"), key.public_key(), days=-3), authority.root, key)
    signed = identity.sign(Note("x"))
    with pytest.raises(ProtocolError, match=f"the certificate of a expired on {day(identity.expires)}"):
        Root(authority.root).verify(signed, Note)
    assert Root(authority.root).verify(signed, Note, expired_ok=True)[1] == Note("x")
    with pytest.raises(ProtocolError, match="not a valid one of this project"):
        Root(Authority("p").root).verify(signed, Note, expired_ok=True)


def test_a_saved_and_renewed_root_and_its_old_certificate_accept_the_same_participants():
    old = Authority("p")
    new = Authority.load(old.save())
    new.renew(5000)
    assert new.root != old.root
    for issuer, root in ((old, new.root), (new, old.root)):
        assert Root(root).verify(issuer.issue("site", "a").sign(Note("x")), Note)[0].name == "a"


def test_the_root_and_a_participant_cannot_sign_for_each_other():
    authority = Authority("p")
    root = Root(authority.root)
    assert root.verify_own(authority.sign(Note("x")), Note) == Note("x")
    with pytest.raises(ProtocolError):
        root.verify_own(authority.issue("server", "hub").sign(Note("x")), Note)
    with pytest.raises(ProtocolError):
        root.verify(authority.sign(Note("x")), Note)
