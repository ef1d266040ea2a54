"""Admins against a server that cheats, and that has the help of old kits. The project is the one that 0.1.0 stored."""

import json
import shutil
import uuid
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
from msgspec import Raw, structs

import ccwf
from ccwf.codec import encode
from ccwf.job import links
from ccwf.job.signed import as_new_job, sign_order
from ccwf.kit.authority_store import AuthorityStore
from ccwf.kit.kit import open_kit
from ccwf.kit.provision import provision
from ccwf.protocol import requests as r
from ccwf.protocol.events import JobStarted
from ccwf.protocol.messages import Deploy
from ccwf.site.job_records import SiteJobRecords
from tests.deployment.cheating import CheatingServer, Lies
from tests.end_to_end.harness import COMPLETED, PATIENCE, ROOT, write_job
from tests.formats.daemons import ADMIN, SITES
from tests.support.links import reserved_port

OTHER = "other@example.org"  # a project_admin who submitted none of the stored jobs


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    home = shutil.copytree(ROOT / "tests/formats/samples/0.1.0", tmp_path_factory.mktemp("cheated") / "sample")
    kits = home / "kits"
    with (home / "project.yml").open("a") as file:
        file.write(f"  - {{name: {OTHER}, type: admin, org: two, role: project_admin}}\n")
    provision(home / "project.yml", kits)
    with reserved_port() as port:
        for name in (ADMIN, OTHER):
            (kits / name / "settings.yaml").write_text(f"server: 127.0.0.1:{port}\n")
        for name in SITES:
            (kits / name / "settings.yaml").write_text("policy: {code: any, download: any}\n")
        with (
            CheatingServer(kits, port, SITES) as server,
            ccwf.connect(kits / ADMIN) as submitter,
            ccwf.connect(kits / OTHER) as other,
        ):
            new = submitter.submit_job(write_job(home / "new", sites=SITES))
            assert submitter.wait_for_job(new, PATIENCE).status == COMPLETED
            yield SimpleNamespace(
                server=server,
                authority=AuthorityStore(kits, "throw-away-keys-for-tests").authority,
                admins={"submitter": submitter, "other": other},
                jobs={"new": new, "old": json.loads((home / "jobs.json").read_text())["completed"]},
            )


@pytest.fixture
def server(project):
    yield project.server
    project.server.lies = Lies()


def kit(project, name="mallory", days=1):
    """A lead's kit that the server's operator has got hold of."""
    identity = project.authority.issue("admin", name, "one", "lead")
    return replace(identity, certificate=project.authority.certify(identity.signer, identity.key.public_key(), days))


def show(server, signed):
    """Answer for every job with this order. Returns the list of the orders that admins then sign."""
    submitted = []

    async def answer(name, request, honest):
        if isinstance(request, r.Submit):
            return submitted.append(request.order)
        reply = await honest(request)
        return (reply[0], signed) if isinstance(request, r.GetJob) else reply

    server.lies.answer = answer
    return submitted


def assert_refused(admin, job, folder, submitted, words):
    for sign_again in (admin.clone_job, admin.resume_job):
        with pytest.raises(ccwf.NotAuthorized, match=words):
            sign_again(job)
    assert submitted == []
    with warnings.catch_warnings(action="error"), pytest.raises((ccwf.NotAuthorized, UserWarning), match=words):
        admin.download_job_result(job, folder)
    assert not list(folder.glob("models/*"))


@pytest.mark.parametrize("age", ["new", "old"])
@pytest.mark.parametrize("who", ["submitter", "other"])
def test_an_honest_servers_jobs_are_downloaded_and_cloned(project, server, tmp_path, age, who):
    admin, job = project.admins[who], project.jobs[age]
    assert admin.download_job_result(job[:8], tmp_path).model()["w"].size
    submitted = show(server, server.do(lambda: server.server.jobs.get(job).record.signed))
    clone = admin.clone_job(job)
    assert (uuid.UUID(clone).version, len(submitted)) == (8, 1)


@pytest.mark.parametrize("age", ["new", "old"])
def test_a_probe_that_the_server_signs_under_a_jobs_id_is_refused(project, server, tmp_path, age):
    job = project.jobs[age]
    probe = structs.replace(server.order_of(job), bundle=links.BUNDLE.digest, overrides={}, simulated=True)
    submitted = show(server, server.identity.sign(probe))
    assert_refused(project.admins["submitter"], job, tmp_path / "out", submitted, r"hub \(server\) may not check links")


def test_a_probe_has_no_models_whatever_the_server_offers(project, server, tmp_path):
    lead, job = kit(project), project.jobs["new"]
    probe = as_new_job(structs.replace(server.order_of(job), bundle=links.BUNDLE.digest), lead.signer)

    async def answer(name, request, honest):
        reply = await honest(structs.replace(request, job=job))
        if isinstance(request, r.GetJob):
            return structs.replace(reply[0], job_id=probe.job), sign_order(lead, probe)
        return reply

    server.lies.answer = answer
    result = project.admins["submitter"].download_job_result(probe.job, tmp_path)
    assert (result.models, list(tmp_path.glob("models/*"))) == ({"last": None, "best": None}, [])


@pytest.mark.parametrize("age", ["new", "old"])
@pytest.mark.parametrize("attempt", [0, 1])
@pytest.mark.parametrize(
    "forger", [{"days": -365}, {"days": 1}, {"name": ADMIN}], ids=["expired", "valid", "the submitter's old kit"]
)
def test_other_code_under_a_jobs_id_is_never_signed_or_downloaded(project, server, tmp_path, age, attempt, forger):
    job = project.jobs[age]
    forged = structs.replace(server.order_of(job), bundle="0" * 64, attempt=attempt)
    submitted = show(server, sign_order(kit(project, **forger), forged))
    words = "does not belong" if age == "new" else "not the one that (north|south) accepted"
    assert_refused(project.admins["submitter"], job, tmp_path / "out", submitted, words)


def test_an_old_id_that_sites_were_taught_after_their_upgrade_is_not_confirmed(project, server, tmp_path):
    """The server hides the sites that know the id, and gives others an order under it."""
    job, lead = project.jobs["old"], kit(project)
    forged = lead.sign(structs.replace(server.order_of(job), bundle="0" * 64))
    records = [SiteJobRecords((server.kits / site / "jobs").joinpath) for site in SITES]
    originals = [site.get(job) for site in records]
    try:
        for site, record in zip(records, originals, strict=True):
            site.put(job, structs.replace(site.get(project.jobs["new"]), order=forged, submitter=record.submitter))
        assert_refused(project.admins["submitter"], job, tmp_path / "out", show(server, forged), "before its upgrade")
    finally:
        for site, record in zip(records, originals, strict=True):
            site.put(job, record)


def test_one_site_cannot_confirm_for_another(project, server):
    async def answer(name, request, honest):
        return await honest(structs.replace(request, site="north") if isinstance(request, r.Confirm) else request)

    server.lies.answer = answer
    with pytest.raises(ccwf.NotAuthorized, match="not the one that south accepted"):
        project.admins["other"].clone_job(project.jobs["old"])


def test_a_job_that_an_expired_kit_made_up_is_not_signed_even_by_its_whole_id(project, server):
    expired, real = kit(project, days=-365), project.jobs["new"]
    order = as_new_job(server.order_of(real), expired.signer)

    async def answer(name, request, honest):
        if isinstance(request, r.GetJob):
            return structs.replace((await honest(r.GetJob(real)))[0], job_id=order.job), sign_order(expired, order)
        return await honest(request)

    server.lies.answer = answer
    assert project.admins["submitter"].get_job_meta(order.job)["submitter"] == "mallory"  # whatever the server says
    with pytest.raises(ccwf.Error, match="north does not know job"):
        project.admins["submitter"].clone_job(order.job)


def test_another_kits_job_is_signed_again_only_by_its_whole_id(project):
    job = project.jobs["new"]
    with pytest.raises(ccwf.NotAuthorized, match=f"the job 'toy' of {ADMIN}.*its whole id: {job}"):
        project.admins["other"].clone_job(job[:8])


@pytest.mark.parametrize("swapped", [r.GetJob, r.ReadModel], ids=["the whole job", "only its model"])
def test_asked_for_one_job_the_server_cannot_hand_over_anothers_model(project, server, tmp_path, swapped):
    async def answer(name, request, honest):
        swap = swapped is r.GetJob or not isinstance(request, r.GetJob)
        return await honest(structs.replace(request, job=project.jobs["old"]) if swap else request)

    server.lies.answer = answer
    admin, job = project.admins["submitter"], project.jobs["new"]
    expected = pytest.raises(ccwf.NotAuthorized, match="another job")
    with expected if swapped is r.GetJob else pytest.warns(match="not its own for this job"):
        admin.download_job_result(job, tmp_path / "out")
    assert not list(tmp_path.glob("out/models/*"))


def test_a_result_names_the_signed_job_whatever_the_servers_events_say(project, server, tmp_path):
    async def answer(name, request, honest):
        reply = await honest(request)
        if isinstance(request, r.GetEvents):
            lie = Raw(encode(JobStarted("another id", "another name", ("west",), "0" * 64, {}, 0)))
            return structs.replace(reply, events=[*reply.events[1:-1], lie, reply.events[-1]])
        return reply

    server.lies.answer = answer
    admin, order = project.admins["submitter"], server.order_of(project.jobs["new"])
    for result in (admin.wait_for_job(order.job), admin.download_job_result(order.job, tmp_path)):
        facts = (result.job_id, result.name, result.sites, result.provenance["bundle"])
        assert facts == (order.job, "toy", SITES, order.bundle)


def test_a_server_that_was_real_is_not_believed_to_simulate(project, server, tmp_path):
    submitted = []

    async def answer(name, request, honest):
        if isinstance(request, r.Submit):
            return submitted.append(request.order)
        reply = await honest(request)
        return structs.replace(reply, simulated=2) if isinstance(request, r.GetOverview) else reply

    server.lies.answer = answer
    with ccwf.connect(server.kits / ADMIN) as later, pytest.raises(ccwf.NotAuthorized, match="allow_simulation"):
        later.submit_job(write_job(tmp_path, sites=SITES))
    assert submitted == []


def test_an_old_job_cannot_be_passed_off_as_a_simulated_one(project, server, tmp_path):
    job = project.jobs["old"]
    submitted = show(server, kit(project).sign(structs.replace(server.order_of(job), simulated=True)))
    assert_refused(project.admins["submitter"], job, tmp_path / "out", submitted, "allow_simulation")


def test_the_server_and_the_sites_refuse_an_id_that_is_not_the_orders(project, server, tmp_path):
    admin, identity = project.admins["submitter"], open_kit(server.kits / ADMIN, "admin").identity
    order = as_new_job(server.order_of(project.jobs["new"]), identity.signer)
    for job in (str(uuid.uuid4()), as_new_job(order, identity.signer).job):
        with pytest.raises(ccwf.NotAuthorized, match="does not belong"):
            admin._connection.ask(r.Submit(sign_order(identity, structs.replace(order, job=job))))

    def tell(hub, site, message):
        swapped = sign_order(kit(project), structs.replace(hub.order, seed=1))
        return Deploy(swapped) if isinstance(message, Deploy) else message

    server.lies.tell = tell
    job = admin.submit_job(write_job(tmp_path, sites=SITES))
    assert "does not belong" in admin.wait_for_job(job, PATIENCE).error["message"]
