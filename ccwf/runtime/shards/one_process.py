"""When simulated sites that share a process take the short way to the same bytes."""

from collections.abc import Sized

from ..messenger import Messenger

MAX_RECORDED_SITES = 64


def needs_no_sharing(messenger: Messenger, sites: Sized) -> bool:
    """Whether one site should do the work for all, and hand them its model by reference.

    Sites in one process have no links to relieve, and sharing would cost a copy of the model for each site and a
    message for each pair. They do share if they record what leaves them, so that the record is a deployment's, unless
    they are too many for that.
    """
    return messenger.shares_memory and (not messenger.is_recorded or len(sites) > MAX_RECORDED_SITES)
