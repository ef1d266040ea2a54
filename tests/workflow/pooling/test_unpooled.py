"""A score whose AUC has stayed at its site cannot pass for one with a value."""

import msgspec
import pytest

import ccwf
from ccwf.codec import decode_message, encode
from ccwf.errors import ProtocolError
from ccwf.protocol.messages import Commit
from ccwf.workflow.pooling.parts import Part

UNPOOLED = ccwf.Round(scores={"a": ccwf.Score(10, {"auc": 0.7}, pooled={"auc": Part("auc", 10, ticket=1)})})


def test_a_workflow_that_reads_it_is_told_to_pool_first():
    with pytest.raises(ccwf.Error, match=r"await self\.pool"):
        UNPOOLED.metrics["auc"]


def test_the_server_refuses_a_commit_of_it():
    commit = Commit(1, 0, has_model=False, final=False)
    msgspec.structs.force_setattr(commit, "record", ccwf.Round(previous=UNPOOLED))
    with pytest.raises(ProtocolError, match="not pooled"):
        decode_message(encode(commit), Commit)
