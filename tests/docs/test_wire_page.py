"""docs/reference/wire.md against the structures that it specifies."""

import re
from typing import get_args

import pytest
from cryptography import x509

from ccwf.job.signed import Submission
from ccwf.protocol import messages as protocol
from ccwf.protocol.events import Logged
from ccwf.protocol.order import Order
from ccwf.tensors.layout import Tensor
from ccwf.trust.certificates import Authority
from ccwf.trust.credentials import Card
from ccwf.wire.peers import Item
from ccwf.wire.releases import VERSION
from tests.end_to_end.harness import ROOT

PAGE = (ROOT / "docs/reference/wire.md").read_text()
WITHIN_A_MACHINE = {protocol.Redial, protocol.Hook, protocol.Observe, protocol.Planned}


def fields(struct):
    return ", ".join(struct.__struct_encode_fields__)


def test_the_tables_of_control_messages_have_each_message_with_its_fields():
    section = PAGE.partition("## Control")[2].partition("\n## ")[0]
    listed = dict(re.findall(r"(?m)^\| `(\w+)` \| ?`?([\w, ]*?)`? \|", section))
    messages = {*get_args(protocol.Down), *get_args(protocol.Up)} - WITHIN_A_MACHINE
    assert listed == {message.__name__: fields(message) for message in messages}


@pytest.mark.parametrize("struct", [Order, protocol.CheckpointRef, protocol.Envelope, Logged, Card, Submission])
def test_a_structure_is_given_with_all_its_fields(struct):
    assert f"{{{fields(struct)}}}`" in PAGE


@pytest.mark.parametrize("item", get_args(Item))
def test_the_table_of_peer_messages_has_each_with_its_fields(item):
    assert f"| `{item.__name__}` | `{fields(item)}` |" in PAGE


def test_a_tensor_is_given_with_all_its_fields():
    assert f"`[{', '.join(Tensor._fields)}]`" in PAGE


def test_the_greeting_and_a_certificates_uri_are_as_the_page_says():
    identity = Authority("project", days=1).issue("admin", "NAME", org="ORG", role="lead")
    extensions = x509.load_der_x509_certificate(identity.certificate).extensions
    (name,) = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert name.value == "ccwf:admin:NAME:ORG:lead"
    assert "`ccwf:<kind>:<name>:<org>:<role>`" in PAGE
    assert f"`{VERSION}`" in PAGE
