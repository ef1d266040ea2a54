"""The two ends of the control streams against each other, with nothing above them."""

import asyncio

from ccwf.protocol.messages import Answer, Close, End, Logs
from ccwf.server.job_streams import ServerJobStreams
from ccwf.site.job_streams import SiteJobStreams
from tests.support.clock import on_fake_clock
from tests.support.network import JOB


class Ends:
    """A server and one site, joined by a link that loses everything while it is `cut`."""

    def __init__(self):
        self.cut = False
        self.at_server = []
        self.at_site = []
        self.start_server()
        self.start_site()

    def start_server(self):
        self.server = ServerJobStreams(
            JOB,
            lambda site, envelope: self._carry(lambda: self.site.receive(envelope)),
            on_message=lambda site, message: self.at_server.append(message),
            on_session_ended=lambda site: self.at_server.append("ended"),
            on_reachable=lambda site, reachable: None,
        )

    def start_site(self):
        self.site = SiteJobStreams(
            lambda envelope: self._carry(lambda: self.server.receive("a", envelope)),
            gate=lambda job, message: message,
            on_message=lambda job, message: self.at_site.append(message),
            on_session_ended=lambda job: self.at_site.append("ended"),
        )

    async def begin(self, epoch=1):
        self.server.begin_session("a", epoch)
        self.server.send("a", End(epoch, 0))
        await asyncio.sleep(1)
        return self

    def _carry(self, deliver):
        if not self.cut:
            asyncio.get_running_loop().call_soon(deliver)


@on_fake_clock
async def test_what_was_sent_over_a_cut_link_arrives_once_after_it_is_mended():
    ends = await Ends().begin()
    ends.cut = True
    ends.server.send("a", Close())
    ends.site.send(JOB, Answer(1))
    ends.cut = False
    await asyncio.sleep(10)
    assert (ends.at_site, ends.at_server) == ([End(1, 0), Close()], [Answer(1)])


@on_fake_clock
async def test_the_server_learns_that_a_restarted_site_does_not_know_the_session():
    ends = await Ends().begin()
    ends.site.close()
    ends.start_site()
    ends.server.reconnected("a")
    await asyncio.sleep(0.1)
    assert ends.at_server == ["ended"]


@on_fake_clock
async def test_only_logged_values_and_warnings_are_carried_into_a_restarted_servers_session():
    ends = await Ends().begin()
    ends.cut = True
    ends.site.send(JOB, Answer(1))
    ends.site.send(JOB, Logs([]))
    ends.server.close()
    ends.start_server()
    ends.cut = False
    await ends.begin(epoch=2)
    assert (ends.at_site, ends.at_server) == ([End(1, 0), End(2, 0)], [Logs([])])


@on_fake_clock
async def test_the_end_of_a_session_is_passed_on_once_and_nothing_is_sent_after_it():
    ends = await Ends().begin()
    ends.server.end_sessions()
    ends.server.end_sessions()
    await asyncio.sleep(1)
    ends.site.send(JOB, Answer(1))
    await asyncio.sleep(10)
    assert (ends.at_site, ends.at_server) == ([End(1, 0), "ended"], [])
