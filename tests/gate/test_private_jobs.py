"""A private job lets nothing leave that depends on the data, but its noisy sums."""

import asyncio
import json
import random
import sys
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from msgspec import structs

import ccwf
from ccwf.errors import NotAuthorized, ProtocolError
from ccwf.execution.calls import Call, Task
from ccwf.gate import private_jobs
from ccwf.gate.control_gate import ControlGate
from ccwf.gate.kept_files import warning_of_kept_files
from ccwf.gate.kinds import Kind
from ccwf.gate.private_jobs import IN_A_PRIVATE_JOB, PROCESS_ENDED, SUM_FAILED, Treatment
from ccwf.gate.private_tasks import PrivateTasks
from ccwf.gate.request_gate import RequestGate
from ccwf.job.load import load_job
from ccwf.job.orders import require_can_start_from
from ccwf.protocol import requests
from ccwf.protocol.messages import Died, LogLine
from ccwf.protocol.order import Order, StartingModel
from ccwf.protocol.policy import ALLOW_ALL, PrivacyRule, SiteRules, rules_for
from ccwf.report.html.sections import sections
from ccwf.report.recorded_result import RecordedResult
from ccwf.report.terminal.summary import summary
from ccwf.storage.sum_journal import SumJournal
from ccwf.tables.shapes import TableShape
from ccwf.testing import run_workflow
from ccwf.trust.certificates import Signer
from tests.support.federation import run_job
from tests.support.network import JOB

COST = ccwf.PrivacyCost(3, 1e-5)
BUDGET = PrivacyRule(8, 1e-5, "mrn")
CLIP = 2.0
PATIENTS = "mrn,x\n" + "".join(f"p{number},{number % 3}\n" for number in range(12))
ONE_MORE = {
    "1,000 rows": "new,1\n" * 1000,
    "huge values": "new,1e300\n",
    "NaN": "new,\n",
}


async def descend(client):
    model = await (await client.starting_model(shared=True)).weights()
    for round in client.rounds:
        rho = COST.rho / client.settings.num_rounds
        total = await client.private_sum(round, "rows", model, shapes={"w": (3,)}, clip=CLIP, rho=rho)
        model = {"w": (model["w"] + total["w"]).astype(np.float32)}
        if client.site == client.sites[0]:
            await client.commit(round, model=model, record=ccwf.Round())


def nobody(value, ctx):
    yield from ()


def private(run=descend, rows=nobody, needs=(), **arguments):
    """A private workflow with that `run`, and that function for its sums."""

    class Private(ccwf.ServerSideController):
        client = type("PrivateClient", (ccwf.ClientSideController,), {"run": run})

        def privacy_cost(self):
            return COST

        def site_functions(self):
            return {"rows": rows}

        def needs(self):
            return set(needs)

    return Private(**arguments)


def telling_rows(folder):
    """A function that tells of its data in every way that a job's code has."""

    def rows(value, ctx):
        frame = ctx.table(folder / f"{ctx.site}.csv", columns={"x": float}, patient="mrn")
        print(len(frame))
        for step, x in enumerate(frame["x"]):
            ctx.log("x", x, step)
        if "new" in frame.index:
            ctx._warn(f"there are {len(frame)} rows")
            ctx.output("new.txt").write_text("new")
            ctx._on_table(TableShape.of(ctx.site, [], with_names=True))
        yield {"w": np.outer(frame["x"], [1, 0, 0])}, frame.index

    return rows


def all_that_leaves(folder, one_more, **options):
    """Run a job in which all randomness, the noise's too, is the same each time. Returns it, and what site b sent."""
    for site in "abc":
        (folder / f"{site}.csv").write_text(PATIENTS + one_more * (site == "b"))
    streams = defaultdict(lambda: random.Random(0))  # one for each caller, since some draw only once in a process

    def urandom(size):
        return streams[sys._getframe(1).f_code].randbytes(size)

    with patch("os.urandom", urandom), patch("time.time", lambda: 1e9):
        job = run_job(private(rows=telling_rows(folder), num_rounds=2), records=True, min_examples=13, **options)
    assert job.error is None
    # The first entry has the process's public keys, which the cryptography library draws.
    return job, job.sent["b"][1:]


@pytest.mark.parametrize("options", [{}, {"secure": True, "privacy": BUDGET}], ids=["no budget", "secure"])
def test_one_more_patient_changes_nothing_but_the_noisy_sums(tmp_path, options):
    before, sent_before = all_that_leaves(tmp_path, "", **options)
    assert {Kind.STATUS, Kind.MESSAGE, Kind.MASKED_INPUT if options else Kind.SUM} <= {e.kind for e in sent_before}
    assert not [entry for entry in sent_before if IN_A_PRIVATE_JOB[Kind(entry.kind)] is Treatment.STAYS]
    for name, one_more in ONE_MORE.items():
        after, sent_after = all_that_leaves(tmp_path, one_more, **options)
        assert after.trace == before.trace, name  # the time and link of every message of every machine
        assert (after.logged, after.warnings, after.events) == ([], before.warnings, []), name
        assert after.workflows == before.workflows, name
        shift = np.linalg.norm(after.model()["w"] - before.model()["w"])
        if name == "NaN":  # that patient counts as 0, so not one byte differs
            assert shift == 0
            assert sent_after == sent_before
            continue
        assert shift <= 2 * CLIP * 1.0001 and (shift > CLIP or name == "huge values"), name
        for was, now in zip(sent_before, sent_after, strict=True):
            assert structs.replace(now, digest="") == structs.replace(was, digest=""), name
            assert now.digest == was.digest or follows_from_a_sum(now), (name, now)


def follows_from_a_sum(entry):
    has_digest_of_model = "digest" in entry.about or entry.about.startswith("copy ")
    return entry.kind in (Kind.SUM, Kind.MASKED_INPUT, Kind.CHECKPOINT) or has_digest_of_model


def test_every_kind_has_its_treatment_and_an_unknown_one_stays():
    assert IN_A_PRIVATE_JOB.keys() == set(Kind)
    with patch.object(private_jobs, "IN_A_PRIVATE_JOB", {}), pytest.raises(NotAuthorized, match="lets no model leave"):
        private_jobs.refuse_in_private_job(Kind.MODEL)


WEIGHTS = {"w": np.zeros(3, np.float32)}
SCORE = ccwf.Score(examples=12)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda client: client.train(WEIGHTS, 0), "cannot use `train`"),
        (lambda client: client.evaluate(WEIGHTS, 0), "cannot use `evaluate`"),
        (lambda client: client.call("rows", None, 0), "cannot use `call`"),
        (lambda client: client.own_model(), "cannot use `own_model`"),
        (lambda client: client.sum("n", {"n": np.ones(1)}), "cannot use `sum`"),
        (lambda client: client.sum_scores("n", {"n": SCORE}, 0), "cannot use `sum_scores`"),
        (lambda client: client.send("a", "n", SCORE), "lets no score leave"),
        (lambda client: client.send("a", "n", [WEIGHTS, SCORE]), "lets no score leave"),
    ],
)
def test_a_way_past_the_noise_is_refused_before_any_function_sees_the_data(step, words):
    ran = []

    async def run(client):
        await step(client)

    def function(value, ctx):
        ran.append(ctx.site)

    job = run_job(private(run, function), train=function, evaluate=function)
    assert f"a private job {words}" in job.error["message"]
    assert not ran


def test_the_first_model_gets_no_data_nor_what_a_sum_has_left(tmp_path):
    seen = []

    async def sum_first(client):
        await client.private_sum("n", "rows", None, shapes={"n": ()}, clip=1, rho=0.01)
        await client.starting_model()

    def rows(value, ctx):
        ctx.cache["rows"] = 12
        ctx.workdir.mkdir(parents=True, exist_ok=True)
        (ctx.workdir / "rows").touch()
        seen.append(ctx.data)
        yield from ()

    def model(ctx):
        seen.append((ctx.data, dict(ctx.cache), list(ctx.workdir.iterdir())))
        return ctx.table(tmp_path / "patients.csv")

    (tmp_path / "patients.csv").write_text(PATIENTS)
    with pytest.raises(ccwf.Error, match=r"only the function of a private_sum may read a table.* without the site's"):
        run_workflow(private(sum_first, rows), model=model, sites=2, data=tmp_path)
    assert seen[:3] == [tmp_path, tmp_path, (None, {}, [])]


def raises_value_error(value, ctx):
    raise ValueError("patient 17")


def raises_own_error(value, ctx):
    ctx.table(ctx.workdir / "patient 17.csv")


def keeps_state(value, ctx):
    ctx.state["rows"] = 12
    yield from ()


@pytest.mark.parametrize("fault", [raises_value_error, raises_own_error, keeps_state])
def test_any_error_of_a_sum_leaves_as_one_sentence_ends_the_job_and_is_paid_for(fault):
    paid, tries = [], []

    def rows(value, ctx):
        if ctx.site != "b":
            return ()
        tries.append(ctx.round)
        return fault(value, ctx)

    async def tries_again(client):
        for label in range(3):
            try:
                await client.private_sum(label, "rows", None, shapes={"n": ()}, clip=1, rho=0.01)
            except ccwf.Error:
                continue

    async def story(federation):
        await federation.until(lambda: federation.over)
        paid.append(SumJournal(federation.directory / "b").rho_released)

    job = run_job(private(tries_again, rows), story=story, records=True)
    assert (job.error["site"], job.error["message"]) == ("b", SUM_FAILED)
    assert {entry.about for entry in job.sent["b"] if entry.kind == Kind.ERROR} == {SUM_FAILED}
    assert tries == [0]
    assert paid == [0]  # since nothing has left


def test_an_author_who_tests_a_workflow_gets_the_error_that_stays():
    with pytest.raises(ccwf.Error, match="keeps the cause at the site") as raised:
        run_workflow(private(rows=raises_value_error), model=WEIGHTS, sites=2)
    assert repr(raised.value.__cause__) == "ValueError('patient 17')"


def test_how_the_executors_process_ended_stays_in_the_log():
    emitted = []
    PrivateTasks("a", emitted.append).from_code(Died("it exited with code 17", killed=True))
    assert emitted == [LogLine(40, "it exited with code 17"), Died(PROCESS_ENDED, killed=True)]


@pytest.mark.parametrize(("cost", "warnings"), [(None, 1), (COST, 0)])
def test_the_server_does_not_hear_that_a_private_job_has_written_a_file(tmp_path, cost, warnings):
    async def write(call):
        ccwf.Context(workdir=tmp_path / "work").output("patient 17.txt").touch()

    emitted = []
    plans = [SimpleNamespace(name="mine", secure=False, privacy=cost)]
    asyncio.run(warning_of_kept_files(write, tmp_path, SiteRules(), plans, emitted.append)(Call(Task.CALL, "a")))
    assert len(emitted) == warnings


def test_errors_keep_their_texts_at_the_site_whatever_share_logs_says():
    assert not rules_for(ALLOW_ALL, secure=False, private=True).share_logs
    assert rules_for(ALLOW_ALL, secure=False, private=False).share_logs


# Requests.

ADMIN = Signer("admin", "lead@example.org", "org", "project_admin")


def ask(kind, *, private, rules):
    """Send the gate a request of this kind. If that passes, the site's reply is an error which says so."""
    root = SimpleNamespace(verify=lambda card, kind: (ADMIN, None))
    control = ControlGate("a", None, knows=lambda job: True)
    gate = RequestGate(
        "a", root, control, lambda: rules, lambda job: ADMIN, lambda job: False, lambda job: private, lambda _: ADMIN
    )

    async def reply(request, reader):
        raise ccwf.Error("it passed")

    request = kind(**{name: JOB if name == "job" else 0 for name in kind.__struct_fields__})
    with pytest.raises(ccwf.Error) as raised:
        asyncio.run(gate.answer(request, reply))
    return str(raised.value)


OF_RESULTS = (requests.OpenModel, requests.ReadModel, requests.ReadCheckpoint, requests.OpenStart, requests.ReadStart)


def test_a_private_job_hands_out_its_results_but_no_log_and_no_file():
    assert "a private job lets no log leave" in ask(requests.GetLog, private=True, rules=ALLOW_ALL)
    assert "a private job lets no file leave" in ask(requests.ReadFile, private=True, rules=ALLOW_ALL)
    with_budget = structs.replace(ALLOW_ALL, privacy=BUDGET)
    assert {ask(kind, private=True, rules=with_budget) for kind in OF_RESULTS} == {"it passed"}


@pytest.mark.parametrize("kind", [*OF_RESULTS, requests.GetLog, requests.ReadFile])
def test_a_site_with_a_budget_hands_out_nothing_of_a_job_from_before(kind):
    assert ask(kind, private=False, rules=ALLOW_ALL) == "it passed"
    assert "its policy (privacy)" in ask(kind, private=False, rules=structs.replace(ALLOW_ALL, privacy=BUDGET))


# Before the job runs.

WORKFLOW = """
import ccwf

class Mine(ccwf.ServerSideController):
    need: str = "model"

    def privacy_cost(self):
        return ccwf.PrivacyCost(1, 1e-5)

    def needs(self):
        return {self.need}
"""
MODULE = "def model(ctx): ...\ndef train(weights, ctx): ...\ndef evaluate(weights, ctx): ...\n"


def load(folder, need="model", **keys):
    job = {"model": "task:model", "executor": {"module": "task"}, "workflows": [{"use": "mine:Mine", "need": need}]}
    (folder / "job.yaml").write_text(json.dumps(job | keys))
    (folder / "mine.py").write_text(WORKFLOW)
    (folder / "task.py").write_text(MODULE)
    return load_job(folder, {}, None)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        *(({"need": need}, f"cannot need `{need}`") for need in ("train", "evaluate", "score", "own_model")),
        ({"model": "{data}/model.npz"}, "cannot have the model '{data}/model.npz'"),
        ({"weights": {"local": ["bn.*"]}}, "cannot have weights.local"),
        ({"executor": {"script": "task.py"}}, "cannot run scripts"),
    ],
)
def test_check_names_what_a_private_job_cannot_have(tmp_path, keys, words):
    with pytest.raises(ccwf.ConfigError) as raised:
        load(tmp_path, **keys)
    assert words in str(raised.value)


def test_a_private_job_starts_from_no_other_jobs_model(tmp_path):
    with pytest.raises(ccwf.ConfigError, match="does not work for a private job"):
        require_can_start_from(load(tmp_path))
    order = Order(JOB, "job", "0" * 64, {}, ("a", "b"), 2, 0, {}, privacy=(COST,))
    order.check()
    with pytest.raises(ProtocolError, match="start from another job's model"):
        structs.replace(order, start_from=StartingModel(job=JOB, name="last")).check()


# The result.


def test_the_result_and_the_reports_state_the_guarantee_and_what_it_rests_on():
    job = run_job(private(), rules_at={"b": {"privacy": BUDGET}})
    assert job.privacy == {"epsilon": 3, "delta": 1e-5, "rho": COST.rho, "unit": "patient"}
    assert (job.provenance["sites_with_budget"], job.events) == (["b"], [])
    result = RecordedResult._from_document(vars(job), None)
    for text in (summary(result), "".join(sections(result))):
        assert "private for each patient, with epsilon 3 and delta 1e-05 (rho 0.2243)" in text
        assert "is kept by b, and not by a, c" in text
        assert all(words in text for words in ("ids", "k times rho", "approval", "whether the job failed"))


def test_a_job_without_a_declared_cost_makes_no_claim():
    async def run(client):
        pass

    plain = private(run)
    type(plain).privacy_cost = lambda self: None
    job = run_job(plain)
    assert "privacy" not in vars(job) and "sites_with_budget" not in job.provenance
    assert "privat" not in summary(RecordedResult._from_document(vars(job), None))
