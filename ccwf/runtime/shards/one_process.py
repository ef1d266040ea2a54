"""When simulated sites that share a process take the short way to the same bytes."""

from collections.abc import Sized

from ..messenger import Messenger

MAX_RECORDED_SITES = 64
MAX_RECORDED_BYTES = 256 * 2**20  # of all sites' models together. Sharing holds each of them several times over


def needs_no_sharing(messenger: Messenger, sites: Sized, model_bytes: int) -> bool:
    """Whether one site should do the work for all, and hand them its model by reference.

    Sites in one process have no links to relieve, and sharing would cost a copy of the model for each site and a
    message for each pair. They do share if they record what leaves them, so that the record is a deployment's, unless
    they are too many for that, or their models too large.
    """
    fits = len(sites) <= MAX_RECORDED_SITES and len(sites) * model_bytes <= MAX_RECORDED_BYTES
    return messenger.shares_memory and not (messenger.is_recorded and fits)
