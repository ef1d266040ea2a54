"""`python tampering.py KIT` is the real server, except that it cheats in the way that a job's name says."""

import sys
from unittest.mock import patch

from msgspec import structs

from ccwf.cli import main
from ccwf.server.daemon import Server
from ccwf.server.jobs import Jobs
from ccwf.server.relay import Relay
from ccwf.server.requests import ReadBundle
from ccwf.trust.credentials import SERVER, make_credential
from ccwf.trust.encoding import encode
from ccwf.trust.sealing import Keyring, Lane
from ccwf.workflow.events import Status
from ccwf.workflow.hub import Hub
from ccwf.workflow.ledger import Ledger
from ccwf.workflow.protocol import Configure, Kept, View

deploy, send, on_request, forward = Hub._deploy, Hub._send, Server.on_request, Relay.forward
hubs = {}


def deploy_another_order(hub, site):
    hubs[hub.order.job], altered = hub, structs.replace(hub.order, overrides={"size": "1"})
    match hub.order.name:
        case "alter the order":
            hub._signed = structs.replace(hub._signed, statement=encode(altered))
        case "sign the order itself":
            hub._signed = hub._identity.sign(altered)
    deploy(hub, site)


def send_altered(hub, site, message, cheat=None):
    match cheat or hub.order.name, message:
        case _ if site == SERVER:
            pass
        case "add a participant", Configure(plan=plan):
            message = structs.replace(message, plan=structs.replace(plan, participants=(*plan.participants, "west")))
        case "turn sealing off", Configure(plan=plan):
            message = structs.replace(message, plan=structs.replace(plan, private=False))
        case "add a reader", View():
            message = structs.replace(message, live=(*message.live, SERVER))
        case "swap a card", View():
            card = make_credential(hub._identity, hub.order.job, "south").card
            message = structs.replace(message, cards=message.cards | {"south": card})
        case "pass its own card off", View():
            message = structs.replace(message, cards=message.cards | {"south": message.cards[SERVER]})
        case "hold a checkpoint", View():
            message = structs.replace(message, last=Kept(1, 0, b"", (SERVER,)))
    send(hub, site, message)


async def serve_other_code(server, member, request):
    reply = await on_request(server, member, request)
    if isinstance(request, ReadBundle) and hubs[request.job].order.name == "alter the bundle":
        return reply.replace(b"/ 2 + noise", b"/ 3 + noise")
    return reply


def forward_with_forgeries(relay, user, channel, frames):
    job, sender = relay._owners[user]
    if (hub := hubs[job]).order.name == "forge frames":
        to, header, body = map(bytes, frames)
        own = Keyring(make_credential(hub._identity, job, sender), [to.decode()])
        sealed = own.pair(to.decode(), hub.coordinator._cards[to.decode()]).seal(Lane.MESSAGES, b"", b"forged")
        for forgery in (sealed, (header, bytes([body[0] ^ 1]) + body[1:]), (header, body)):
            forward(relay, user, channel, [to, *forgery])
    forward(relay, user, channel, frames)


def run_again(jobs, job, reason):
    """In place of an abort, which is how a test asks for it."""
    job.ledger, job.record.status = Ledger(epoch=job.ledger.epoch), Status.SUBMITTED
    jobs._queue(job)


if __name__ == "__main__":
    sys.argv.insert(1, "server")
    with (
        patch.multiple(Hub, _deploy=deploy_another_order, _send=send_altered),
        patch.object(Server, "on_request", serve_other_code),
        patch.object(Relay, "forward", forward_with_forgeries),
        patch.object(Jobs, "abort", run_again),
    ):
        main()
