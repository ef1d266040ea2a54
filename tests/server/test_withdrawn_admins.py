"""A queued job starts only while the kit that signed it is on the roster."""

import asyncio

import pytest
import yaml

from ccwf.job import links
from ccwf.job.signed import as_new_job, sign_order
from ccwf.kit.kit import open_kit
from ccwf.kit.provision import provision
from ccwf.kit.roster import Member, Roster
from ccwf.protocol.events import Status
from ccwf.protocol.order import Order
from ccwf.protocol.requests import Upload
from ccwf.server.daemon import ServerConfig, open_server

LEAD = {"name": "lead", "type": "admin", "role": "lead"}
OTHERS = [{"name": "hub", "type": "server"}, {"name": "a", "type": "site"}, {"name": "b", "type": "site"}]


def provided(home, admins, **options):
    (home / "project.yml").write_text(yaml.safe_dump({"name": "tests", "participants": OTHERS + admins}))
    provision(home / "project.yml", home / "kits", **options)


@pytest.mark.parametrize("restart", [False, True], ids=["running server", "stopped server"])
@pytest.mark.parametrize(
    ("admins", "options", "refusal"),
    [
        ([LEAD], {"replace": ["lead"]}, "the kit with which lead signed the job has been replaced"),
        ([], {}, "lead, who signed the job, is no longer in the project"),
        ([LEAD | {"role": "member"}], {}, "lead (member) may not submit jobs"),
        ([LEAD], {"renew": True}, None),
    ],
    ids=["replaced", "removed", "demoted", "renewed"],
)
def test_a_queued_job_is_refused_and_audited_once_its_kit_is(tmp_path, admins, options, refusal, restart):
    provided(tmp_path, [LEAD])
    hub = open_kit(tmp_path / "kits/hub", "server")
    lead = open_kit(tmp_path / "kits/lead", "admin").identity
    order = as_new_job(Order("", "job", links.BUNDLE.digest, {"lr": "1"}, ("a", "b"), 2, 0, {}), lead.signer)
    config = ServerConfig(
        identity=hub.identity,
        roster=Roster.watch(hub),
        bind="127.0.0.1:0",
        directory=hub.directory,
        directory_of=hub.directory.joinpath,
    )

    def outcome(server):
        return server.jobs.get(order.job), [(entry.who, entry.target) for entry in server.store.audit_trail(9)]

    async def story():
        async with open_server(config) as server:
            server.bundles.receive("lead", Upload(order.bundle, len(links.BUNDLE.data), 0, links.BUNDLE.data))
            server.jobs.submit(sign_order(lead, order), order, lead.signer)
            provided(tmp_path, admins, **options)
            if not restart:
                server.site_handlers.on_connected("a")
                return outcome(server)
        async with open_server(config) as server:
            server.jobs.pick_up()
            return outcome(server)

    job, audit = asyncio.run(story())
    if refusal is None:
        assert (job.record.status, audit) == (Status.SUBMITTED, [])
    else:
        assert (job.record.status, audit) == (Status.CAN_NOT_SCHEDULE, [("lead", order.job)])
        assert refusal in job.ledger.outcome.failure.message


def test_a_roster_without_signing_keys_takes_only_the_very_certificate(tmp_path):
    provided(tmp_path, [LEAD])
    lead = open_kit(tmp_path / "kits/lead", "admin").identity
    assert Member("lead", "admin", "", "lead", b"", lead.expires).holds(lead.certificate)
    assert not Member("lead", "admin", "", "lead", b"", lead.expires + 1).holds(lead.certificate)
