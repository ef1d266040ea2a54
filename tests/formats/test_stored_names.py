"""Names that users' stored data holds. Renaming a class must not change them."""

from typing import get_args

from ccwf.job.signed import Confirmation, Submission
from ccwf.kit.roster import Membership
from ccwf.protocol.events import Event
from ccwf.protocol.messages import StateSaved
from ccwf.protocol.order import Order
from ccwf.protocol.pieces import Piece


def test_the_tags_in_a_job_store_stay():
    tags = {kind.__struct_config__.tag for kind in (*get_args(Event), Piece, StateSaved)}
    assert tags >= {
        *("JobStarted", "WorkflowStarted", "RoundFinished", "Evaluated", "SiteActive", "Logged", "Notice", "Warned"),
        *("JobFinished", "Piece", "StateSaved"),
    }


def test_the_purposes_of_stored_signatures_stay():
    purposes = [kind.purpose for kind in (Order, Submission, Confirmation, Membership)]
    assert purposes == ["Order", "Submission", "Confirmation", "Membership"]
