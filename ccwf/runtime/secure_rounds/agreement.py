"""Every site's comparison of its model with every other's. No site, and not the server, is trusted to do it for all."""

from collections.abc import Sequence

from ...errors import Error, listing
from ..activity import ActivityTracker
from ..messenger import Messenger


class Agreement:
    """The messages by which the sites of a view find that they have the same model."""

    def __init__(self, messenger: Messenger, tracker: ActivityTracker, sites: Sequence[str], subject: str) -> None:
        """`subject` keeps the topics apart. A workflow's own are reprs of tuples, so they never clash with these."""
        self._digests_topic = f"digests of the {subject}"
        self._noted_topic = f"agreement on the {subject}"
        self._messenger = messenger
        self._tracker = tracker
        self._sites = sites

    async def compare(self, digests: list[bytes], what: str, cause: str) -> None:
        """Send all sites these digests, and fail unless each sends the same. `what` and `cause` word the failure.

        Sites in one process have no channel to distrust, and may be thousands. They compare with the first site only.
        """
        site = self._messenger.site
        with_all = not self._messenger.shares_memory or site == self._sites[0]
        others = [other for other in self._sites if other != site] if with_all else self._sites[:1]
        await self._messenger.send(others, self._digests_topic, digests, "a digest")
        if odd := [other for other in others if await self._take(self._digests_topic, other) != digests]:
            raise Error(f"{what} at {listing(odd, 3)} is not the one at {site}. {cause}")

    async def confirm(self, leader: str) -> None:
        """Tell the site that will commit that this one has noted the agreement. That site waits for all to do so."""
        await self._messenger.send([leader], self._noted_topic, None, "a report")
        for site in self._sites if self._messenger.site == leader else ():
            await self._take(self._noted_topic, site)

    async def _take(self, topic: str, sender: str) -> object:
        with self._tracker.doing("wait", f"waiting for {sender} on the {topic}"):
            return (await self._messenger.take(topic, sender))[1]
