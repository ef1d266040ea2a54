"""How many bytes a simulated swarm moves between its participants."""

from dataclasses import dataclass
from unittest.mock import patch

import ccwf
from ccwf.supervision import state_machine
from tests.end_to_end.harness import COMPLETED
from tests.end_to_end.taps import proxy_direct_lanes, tap_server


@dataclass
class MeasuredJob:
    """A completed job, and all that its sites sent: on their direct lanes, as TCP carried it, and to the server."""

    result: ccwf.JobResult
    sent_by_round: list[int]
    """The bytes so far, at the moment when the server learned of each round's commit."""
    sent: int
    """In the whole job, which also hands out the results and may score them."""

    def bytes_per_round(self, first_model):
        """All up to the last commit but one copy of the first model for each other site, spread over the rounds."""
        return (self.sent_by_round[-1] - (len(self.result.sites) - 1) * first_model) / len(self.sent_by_round)

    def least_per_round(self, update):
        """Each site but the one that averages has to send its update, and to get the average."""
        return 2 * (len(self.result.sites) - 1) * update


def measure(job, sites, **arguments):
    sent_by_round = []

    def sent():
        return len(server.seen) + sum(link.carried for link in links)

    def round_finished(*fields):
        sent_by_round.append(sent())
        return ccwf.RoundFinished(*fields)

    with (
        tap_server() as server,
        proxy_direct_lanes() as links,
        patch.object(state_machine, "RoundFinished", round_finished),
    ):
        result = ccwf.simulate(job, sites=sites, **arguments)
    assert (result.status, result.error) == (COMPLETED, None)
    return MeasuredJob(result, sent_by_round, sent())


def size(weights):
    return sum(tensor.nbytes for tensor in weights.values())
