"""What the server and the network see of a model, and what happens when a direct lane fails."""

from dataclasses import dataclass

import pytest

import ccwf
from tests.end_to_end import plain, toy
from tests.end_to_end.harness import COMPLETED, write_job
from tests.end_to_end.taps import WAIT_FOR_DIRECT_LANES, proxy_direct_lanes, tap_server, unreachable_direct_lanes

SITES = ["a", "b"]
sizes = pytest.mark.parametrize("size", [toy.BIG, toy.SMALL], ids=["chunked", "inline"])


@dataclass
class Travelled:
    """The models that had to pass from one site to the other."""

    models: dict

    @property
    def nbytes(self):
        return sum(weights["w"].nbytes for weights in self.models.values())

    def share_in(self, recording):
        """For each model, the share of its samples that occur in `recording`."""
        shares = {}
        for name, weights in self.models.items():
            data = weights["w"].tobytes()
            samples = [data[at : at + 16] for at in range(0, len(data) - 16, len(data) // 256 * 16)]
            shares[name] = sum(sample in recording for sample in samples) / len(samples)
        return shares


def run_swarm(home, size=toy.BIG, *, private=True, relay=False, code="", shards="auto"):
    swarm = {"use": "swarm", "num_rounds": 2, "private_p2p": private, "shards": shards}
    job = write_job(home, code, [swarm], {"size": size})
    result = ccwf.simulate(job, sites=SITES, workspace=home / "run", relay=relay)
    assert (result.status, result.error, result.events) == (COMPLETED, None, [])
    initial = toy.initial_model(ccwf.Context(params={"size": size}))
    history = plain.swarm(toy.train, initial, SITES, 2)
    plain.assert_same(result.model(), history.models[-1])
    trained = {"trained at b": history.updates[0]["b"], "trained at a": history.updates[1]["a"]}
    return Travelled({"initial": initial, **trained, "averaged": history.models[0], "final": history.models[1]})


@sizes
def test_the_relay_carries_every_model_and_sees_no_weights(tmp_path, size):
    with tap_server() as server:
        travelled = run_swarm(tmp_path, size, relay=True)
    assert len(server.seen) > server.relayed >= travelled.nbytes
    assert travelled.share_in(server.seen) == dict.fromkeys(travelled.models, 0)


@sizes
def test_without_private_p2p_the_relay_sees_the_weights(tmp_path, size):
    with tap_server() as server:
        travelled = run_swarm(tmp_path, size, private=False, relay=True, shards=1)  # so that whole updates travel
    assert travelled.share_in(server.seen) == dict.fromkeys(travelled.models, 1)


def test_a_direct_lane_carries_the_models_sealed_and_past_the_relay(tmp_path):
    with tap_server() as server, proxy_direct_lanes() as links:
        travelled = run_swarm(tmp_path, code=WAIT_FOR_DIRECT_LANES)
    recording = b"".join(stream for link in links for stream in link.streams)
    assert len(recording) >= travelled.nbytes
    assert travelled.share_in(recording + server.seen) == dict.fromkeys(travelled.models, 0)
    assert 0 < server.relayed < travelled.models["final"]["w"].nbytes / 10


def test_an_unreachable_direct_lane_falls_back_to_the_relay(tmp_path):
    with tap_server() as server, unreachable_direct_lanes():
        travelled = run_swarm(tmp_path)
    assert server.relayed >= travelled.nbytes
    assert travelled.share_in(server.seen) == dict.fromkeys(travelled.models, 0)


def test_a_transfer_whose_direct_lane_is_cut_goes_on_over_the_relay(tmp_path):
    limit = 800_000  # in the middle of the first model's second chunk
    with tap_server() as server, proxy_direct_lanes(limit) as links:
        travelled = run_swarm(tmp_path, code=WAIT_FOR_DIRECT_LANES)
    assert [limit <= link.carried < 1.2 * limit for link in links] == [True, True]
    assert server.relayed >= travelled.nbytes - sum(link.carried for link in links)
    assert travelled.share_in(server.seen) == dict.fromkeys(travelled.models, 0)
