"""Sites against a server that cheats: the rows of the tables about the server in docs/explanation/security.md."""

import numpy as np
import pytest
from msgspec import structs

import ccwf
from ccwf.codec import encode
from ccwf.controllers import CrossSiteEval, FedAvg, Swarm
from ccwf.job.signed import as_new_job, sign_order
from ccwf.protocol.messages import CheckpointRef, Close, Configure, Deploy, End, View
from ccwf.protocol.requests import ReadBundle
from ccwf.storage.checkpoint_file import contents_of
from ccwf.storage.receipts import read_receipt
from ccwf.tensors.snapshot_file import read_snapshot
from ccwf.trust.credentials import SERVER, make_credential
from ccwf.trust.sealing import Keyring, Lane
from tests.deployment.cheating import CheatingServer, Lies, cheating_in_memory
from tests.deployment.cluster import Cluster
from tests.deployment.hands import refusals
from tests.end_to_end import plain, toy
from tests.end_to_end.harness import COMPLETED, PATIENCE, files_in, write_job
from tests.support.federation import run_job

SITES = ["north", "south"]
ROUNDS = 2
DATA = b"a row of a patient at north"
CODE = """
def train(weights, ctx):
    print(ctx.data.read_text())
    ctx.state["kept"] = np.frombuffer(ctx.data.read_bytes()[::-1], np.uint8).copy()
    ctx.log("a logged value", 1)
    return toy.train(weights, ctx)
"""


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Cluster(directory := tmp_path_factory.mktemp("cheated"), SITES) as cluster:
        (directory / "rows").write_bytes(DATA)
        for site in SITES:
            cluster.configure(site, data=str(directory / "rows"))
        server = cluster.enter_context(CheatingServer(cluster.kits, cluster.port, SITES))
        yield server, cluster.connect()


@pytest.fixture
def server(deployment):
    yield deployment[0]
    deployment[0].lies = Lies()


@pytest.fixture
def boss(deployment):
    return deployment[1]


def with_forgeries(run, sender, frames):
    to, header, body = frames
    own = Keyring(make_credential(run.identity, run.order.job, sender), [to.decode()])
    forged = own.pair(to.decode(), run._driver._cards[to.decode()]).seal(Lane.MESSAGES, b"", b"forged")
    return [[to, *forged], [to, header, bytes([body[0] ^ 1]) + body[1:]], frames, frames]


@pytest.fixture(scope="module")
def finished(deployment, tmp_path_factory):
    """A job that ran while the server forged frames, and whose end the server kept from the sites."""
    server, boss = deployment
    directory = tmp_path_factory.mktemp("finished")

    def tell(run, site, message):
        if isinstance(message, Close) and site != SERVER:
            return run._driver.set_connected(site, False)  # so that the server does not wait for the answer
        return message

    server.lies.relay, server.lies.tell, server.lies.ends_session = with_forgeries, tell, lambda site: False
    folder = write_job(directory, CODE, [{"use": "swarm", "num_rounds": ROUNDS}], {"size": toy.BIG, "marked": 0})
    job = boss.submit_job(folder, {"marked": 123456789})
    assert boss.wait_for_job(job, PATIENCE).status == COMPLETED
    result = boss.download_job_result(job, directory / "out")
    server.lies = Lies()
    return result


def training():
    """The models and updates of the job `finished`, computed plainly."""
    updates = []

    def train(weights, ctx):
        updates.append((result := toy.train(weights, ctx)).weights)
        return result

    initial = toy.initial_model(ccwf.Context(params={"size": toy.BIG}))
    return [initial, *plain.swarm(train, initial, SITES, ROUNDS).models], updates


def test_forged_altered_and_repeated_frames_are_dropped_and_audited(boss, finished):
    plain.assert_same(finished.model(), training()[0][-1])
    assert {(f"a peer of {site}", "send a frame", finished.job_id) for site in SITES} <= set(refusals(boss))


def test_the_server_learns_the_code_the_overrides_the_logged_values_and_the_machines(server, boss, finished):
    boss.get_machine_info("north")
    for text in (b"ctx.data.read_text()", b"123456789", b"a logged value", b"fingerprint", b"memory_available"):
        assert text in server.seen


def test_the_server_learns_no_data_log_state_update_checkpoint_or_downloaded_model(server, boss, finished):
    with pytest.raises(ccwf.NotAuthorized, match="share_logs"):
        boss.get_job_logs(finished.job_id, "north")
    models, updates = training()
    slices = [model["w"][start:][:8].tobytes() for model in models + updates for start in (0, 300_000, -8)]
    at_north = b"".join(files_in(server.kits / "north" / "jobs" / finished.job_id).values())
    assert all(secret in at_north for secret in (DATA, DATA[::-1], models[-1]["w"][:8].tobytes()))
    known = bytes(server.seen) + b"".join(files_in(server.kits / "hub").values())
    assert len(known) > 4 * toy.BIG * len(updates) / 2  # the models did pass through it
    assert [secret for secret in (DATA, DATA[::-1], *slices) if secret in known] == []


def test_the_server_learns_no_plain_hash_of_a_model_or_checkpoint_and_no_key_of_a_digest(server, finished):
    folder = server.kits / "north" / "jobs" / finished.job_id
    receipt = read_receipt(folder, "last")
    checkpoints = list(folder.glob("recovery/checkpoint-*"))
    secrets = [bytes.fromhex(receipt.sha256), receipt.key]
    secrets += [path.read_bytes()[-16:] for path in checkpoints]
    secrets += [contents_of(read_snapshot(path).body).key for path in checkpoints]
    known = bytes(server.seen) + b"".join(files_in(server.kits / "hub").values())
    assert checkpoints
    assert receipt.digest.encode() in known
    assert [secret for secret in secrets if secret in known or secret.hex().encode() in known] == []


@pytest.mark.parametrize("restart", [False, True], ids=["the same process", "after a restart"])
def test_a_finished_job_is_not_run_again_though_its_end_was_withheld(server, boss, finished, restart):
    job, folder = finished.job_id, server.kits / "north" / "jobs" / finished.job_id
    server.lies.ends_session = lambda site: False

    def tell(run, site, message):
        if isinstance(message, Close) and site != SERVER and not restart:
            return run._driver.set_connected(site, False)
        return message

    server.lies.tell = tell
    if restart:
        server.restart(*SITES)
    before = [files_in(folder / part) for part in ("models", "recovery")]
    server.run_again(job)
    list(boss.follow(job, PATIENCE))
    assert "no admin has signed a resume" in boss.get_job_meta(job)["error"]["message"]
    assert [files_in(folder / part) for part in ("models", "recovery")] == before


def altered(**changes):
    return lambda run, signed: structs.replace(signed, statement=encode(structs.replace(run.order, **changes)))


def made_up(run, signed):
    return sign_order(run.identity, as_new_job(run.order, run.identity.signer))


@pytest.mark.parametrize(
    ("forge", "refusal"),
    [
        (altered(overrides={"size": "1"}), "the signature on this order is wrong"),
        (altered(sites=(*SITES, "west")), "the signature on this order is wrong"),
        (made_up, "hub (server) may not submit jobs"),
    ],
    ids=["overrides", "sites", "made up"],
)
def test_an_order_that_no_admin_signed_is_refused_by_the_one_site_that_gets_it(server, boss, tmp_path, forge, refusal):
    def tell(run, site, message):
        return Deploy(forge(run, message.order)) if isinstance(message, Deploy) and site == "south" else message

    server.lies.tell = tell
    error = boss.wait_for_job(job := boss.submit_job(write_job(tmp_path)), PATIENCE).error
    assert (error["site"], refusal in error["message"]) == ("south", True)
    assert not (server.kits / "south" / "jobs" / job).exists()


def test_other_code_than_was_signed_is_refused(server, boss, tmp_path):
    async def answer(name, request, honest):
        reply = await honest(request)
        return reply.replace(b"/ 2 + noise", b"/ 3 + noise") if isinstance(request, ReadBundle) else reply

    server.lies.answer = answer
    error = boss.wait_for_job(job := boss.submit_job(write_job(tmp_path)), PATIENCE).error
    assert "not what the submitter signed" in error["message"]
    assert not list(server.kits.glob(f"*th/jobs/{job}/code"))


def with_plan(**changes):
    return Configure, lambda run, message: structs.replace(message, plan=structs.replace(message.plan, **changes))


def with_card(card):
    return View, lambda run, view: structs.replace(view, cards=view.cards | {"south": card(run, view)})


LIES_TO_JOB_PROCESSES = {
    "add a participant": (*with_plan(participants=(*SITES, "west")), "not those of the signed job"),
    "change an argument": (*with_plan(num_rounds=7), "not those of the signed job"),
    "turn sealing off": (*with_plan(private=False), "not those of the signed job"),
    "add a reader": (
        View,
        lambda run, view: structs.replace(view, live=(*view.live, SERVER)),
        "other participants than the signed job allows",
    ),
    "swap a site's keys": (
        *with_card(lambda run, view: make_credential(run.identity, run.order.job, "south").card),
        "given as south's are not its own",
    ),
    "pass its own keys off": (*with_card(lambda run, view: view.cards[SERVER]), "given as south's are not its own"),
    "name a result of its own": (
        View,
        lambda run, view: structs.replace(view, results={"filler": CheckpointRef(1, 0, b"", ("north",))}),
        "a result that the signed job does not have",
    ),
    "hold a checkpoint": (
        View,
        lambda run, view: structs.replace(view, results={"last": CheckpointRef(1, 0, b"", (SERVER,))}),
        "a checkpoint at someone who took no part",
    ),
}


@pytest.mark.parametrize("lie", LIES_TO_JOB_PROCESSES)
def test_a_job_process_refuses_when_the_server_tries_to(lie):
    kind, alter, refusal = LIES_TO_JOB_PROCESSES[lie]

    def tell(run, site, message):
        return alter(run, message) if site == "north" and isinstance(message, kind) else message

    with cheating_in_memory(tell):
        outcome = run_job(Swarm(), sites=SITES)
    assert (outcome.error["site"], refusal in outcome.error["message"]) == ("north", True)
    assert not outcome.files["north"]


@pytest.mark.parametrize(
    "changes", [{"closing": False, "results": {}}, {"results": {}}], ids=["train again", "remove the model"]
)
def test_a_later_workflow_cannot_be_used_to_reopen_an_earlier_one(changes):
    closing = {}

    def tell(run, site, message):
        if isinstance(message, View) and message.workflow == 0:
            closing[site] = message
        elif isinstance(message, View) and site != SERVER:
            return structs.replace(closing[site], number=message.number, **changes)
        return message

    with cheating_in_memory(tell):
        outcome = run_job(Swarm(), CrossSiteEval(), sites=SITES, evaluate=toy.evaluate)
    assert "no admin has signed a resume" in outcome.error["message"]
    np.testing.assert_allclose(outcome.files["north"]["last"]["w"], 5 / 3, rtol=1e-6)


def test_a_closing_view_that_comes_again_without_a_site_leaves_that_sites_model():
    told = []

    def tell(run, site, message):
        if site == "west" and isinstance(message, View) and message.closing:
            told.append(message)
        elif site == "west" and isinstance(message, End):
            return structs.replace(told[-1], number=told[-1].number + 1, live=tuple(SITES))
        return message

    with cheating_in_memory(tell):
        outcome = run_job(Swarm(min_clients=2), sites=[*SITES, "west"])
    np.testing.assert_allclose(outcome.files["west"]["last"]["w"], 14 / 6, rtol=1e-6)


def run_as_if_fedavg(workflows, misleads):
    """Tell the sites that `misleads` picks that the swarm's closing view is one of `fedavg`.

    The server begins with the swarm, since a site refuses by itself a workflow that it has seen close.
    """

    def tell(run, site, message):
        if isinstance(message, Deploy):
            run._ledger.workflow = workflows.index(Swarm)
        if isinstance(message, View) and message.closing and site != SERVER and misleads(site, message):
            return structs.replace(message, workflow=workflows.index(FedAvg))
        return message

    with cheating_in_memory(tell):
        return run_job(*(workflow() for workflow in workflows), sites=[*SITES, "west"])


@pytest.mark.parametrize("workflows", [(Swarm, FedAvg), (FedAvg, Swarm)], ids=["fedavg last", "fedavg first"])
def test_a_site_that_is_told_fedavg_for_a_view_of_the_swarm_gets_no_checkpoint(workflows):
    outcome = run_as_if_fedavg(workflows, lambda site, view: site not in view.results["last"].holders)
    assert "different workflows for one view" in outcome.error["message"]
    assert outcome.files["south"] == {}


def test_no_holder_opens_a_swarms_checkpoint_in_a_view_of_the_fedavg_before(caplog):
    outcome = run_as_if_fedavg((FedAvg, Swarm), lambda site, view: True)
    assert "no whole checkpoint" in outcome.error["message"]
    assert "a checkpoint of a later one" in caplog.text


@pytest.mark.parametrize("closing", [False, True], ids=["to go on from", "to end with"])
def test_a_swarm_does_not_take_the_servers_checkpoint_of_fedavg_for_its_own(closing):
    of_fedavg = []

    def tell(run, site, message):
        if isinstance(message, View) and message.workflow == 0:
            of_fedavg.append(message.results.get("last"))
        elif isinstance(message, View) and message.closing == closing and site != SERVER:
            changes = {"results": {"last": of_fedavg[-1]}} if closing else {"checkpoint": of_fedavg[-1]}
            return structs.replace(message, **changes)
        return message

    with cheating_in_memory(tell):
        outcome = run_job(FedAvg(), Swarm(num_rounds=2), sites=SITES)
    assert "a checkpoint of an earlier workflow" in outcome.error["message"]


def test_a_later_workflows_closing_view_cannot_have_a_site_delete_its_model():
    def tell(run, site, message):
        if site == "north" and isinstance(message, View) and message.closing and message.workflow == 1:
            return structs.replace(message, results={"last": CheckpointRef(99, 0, b"", ())}, live=("south", "west"))
        return message

    with cheating_in_memory(tell):
        outcome = run_job(Swarm(), CrossSiteEval(min_clients=2), sites=[*SITES, "west"], evaluate=toy.evaluate)
    np.testing.assert_allclose(outcome.files["north"]["last.before-workflow-2"]["w"], 14 / 6, rtol=1e-6)
