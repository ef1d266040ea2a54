"""`private_sum` in whole jobs: what it sends, what it costs, and its recovery."""

import itertools
import math

import numpy as np
import pytest

import ccwf
from ccwf.runtime.messenger import Messenger
from ccwf.runtime.sums import discrete_gaussian
from ccwf.runtime.sums.outbox import Outbox
from ccwf.storage.sum_journal import JOURNAL, Slot, SumJournal
from ccwf.testing import Restart, run_workflow
from tests.support.chaos.private_watch import watching_private_releases

COST = ccwf.PrivacyCost(epsilon=1000, delta=1e-5)


def workflow(run, cost=COST, **arguments):
    client = type("Client", (ccwf.ClientSideController,), {"run": run})
    members = {"client": client, "privacy_cost": lambda self: cost}
    return type("Private", (ccwf.ServerSideController,), members)(**arguments)


def one_sum(rows, totals=None, cost=COST, sites=2, terms=(), **options):
    """Run a job of one sum over what `rows` yields, and return its total."""
    totals = [] if totals is None else totals

    async def run(self):
        arguments = {"shapes": {"x": (3,)}, "clip": 1, "rho": 200} | dict(terms)
        totals.append(await self.private_sum("s", "rows", **arguments))

    run_workflow(workflow(run, cost), functions={"rows": rows}, sites=sites, **options)
    return totals[0]


def ten_patients(value, ctx):
    yield {"x": np.full((20, 3), 0.25)}, np.arange(20) // 2


@pytest.fixture
def fixed_keys(monkeypatch):
    numbers = itertools.count()
    monkeypatch.setattr(discrete_gaussian, "new_key", lambda: next(numbers).to_bytes(32))


@pytest.fixture
def sent(monkeypatch):
    """Each message between sites, as its sender, receivers, topic and value."""
    messages = []
    send = Messenger.send

    async def watched(self, to, topic, value, *rest, **options):
        shown = value[1].tobytes() if options.get("of_sum") else value
        messages.append((self.site, tuple(to), topic, None if topic == "sum seeds" else shown))
        await send(self, to, topic, value, *rest, **options)

    monkeypatch.setattr(Messenger, "send", watched)
    return messages


@pytest.mark.parametrize(("sites", "secure"), [(2, False), (3, False), (3, True)])
def test_all_sites_get_one_total_with_the_noise_of_each_and_only_a_secure_job_masks(fixed_keys, sent, sites, secure):
    def rows(value, ctx):
        if ctx.site != "site-2":  # which has no rows, and still adds its noise
            yield {"x": np.full((20, 3), 0.25), "zeros": np.zeros((20, 50, 100))}, np.arange(20) // 2

    totals = []
    total = one_sum(rows, totals, sites=sites, secure=secure, terms={"shapes": {"zeros": (50, 100), "x": (3,)}})
    assert total["x"] == pytest.approx([5 * (sites - 1)] * 3, abs=0.4)
    assert (total["zeros"].shape, total["zeros"].dtype) == ((50, 100), np.float64)
    assert total["zeros"].std() == pytest.approx(math.sqrt(sites / 400), rel=0.04)
    assert [np.array_equal(each["zeros"], total["zeros"]) for each in totals] == [True] * sites
    inputs = [np.frombuffer(value, "<i8") for _, _, topic, value in sent if topic.endswith("masked input")]
    assert [np.abs(each).max() > 2**40 for each in inputs] == [secure] * sites


def test_equal_seeds_give_other_noise():
    first, second = (one_sum(ten_patients, seed=7)["x"] for _ in range(2))
    assert (first != second).all()


@pytest.mark.parametrize("value", [1.0, 1e300, np.nan])
def test_a_patient_with_1000_rows_changes_only_the_input_and_the_total_and_those_by_at_most_clip(
    monkeypatch, sent, value
):
    def with_patient(_, ctx):
        yield from ten_patients(_, ctx)
        for _ in range(10 if ctx.site == "site-2" else 0):
            yield {"x": np.full((100, 3), value)}, [99] * 100

    monkeypatch.setattr(discrete_gaussian, "new_key", lambda: bytes(32))
    without = one_sum(ten_patients)["x"]
    before = sent.copy()
    sent.clear()
    shift = np.linalg.norm(one_sum(with_patient)["x"] - without)
    changed = {(one[0], one[2]) for one, other in zip(before, sent, strict=True) if one != other}
    assert shift == 0 if np.isnan(value) else 0.999 < shift <= 1
    assert changed == (set() if np.isnan(value) else {("site-2", "sum 1: unmasked input"), ("site-1", "sum 1: total")})


def test_a_redone_round_sends_the_same_input_for_free_even_if_the_data_has_changed():
    calls = []
    totals = {}

    def rows(value, ctx):
        calls.append((ctx.site, ctx.round))
        yield {"x": [len(calls)]}, ["one"]

    async def run(self):
        for round in self.rounds:
            total = await self.private_sum("s", "rows", shapes={"x": ()}, clip=100, rho=COST.rho / 3)
            totals.setdefault(round, []).append(float(total["x"]))
            if self.site == self.sites[0]:
                await self.commit(round, None)

    faults = [Restart("site-1", 0), Restart("site-2", 1), Restart("server", 2)]
    with watching_private_releases():
        run_workflow(workflow(run, num_rounds=3), functions={"rows": rows}, sites=2, faults=faults)
    assert sorted(calls) == [(site, round) for site in ("site-1", "site-2") for round in range(3)]
    assert len(totals[0]) == len(totals[1]) == 4
    assert [len(set(each)) for each in totals.values()] == [1, 1, 1]


def test_a_workflow_cannot_spend_more_than_it_declares_even_after_a_restart():
    calls = []

    def rows(value, ctx):
        calls.append(ctx.round)
        return []

    async def run(self):
        for round in self.rounds:
            await self.private_sum("s", "rows", shapes=None, clip=1, rho=COST.rho * 0.4)
            if self.site == self.sites[0]:
                await self.commit(round, None)

    faults = [Restart("site-1", 1), Restart("site-2", 1)]
    with pytest.raises(ccwf.Error, match="that its privacy_cost declares"):
        run_workflow(workflow(run, num_rounds=3), functions={"rows": rows}, sites=2, faults=faults)
    assert sorted(calls) == [0, 0, 1, 1]


def test_the_journal_has_each_payment_once_and_a_damaged_one_is_no_refund(tmp_path):
    for slot, rho in [((0, 0, 0), 0.25), ((0, 0, 0), 0.25), ((0, 0, 0), 0.5), ((1, 0, 0), 1)]:
        Outbox(tmp_path).pay(Slot(*slot), rho, budget=1)
    with pytest.raises(ccwf.Error, match=r"has spent 0\.75 of the 1 "):
        Outbox(tmp_path).pay(Slot(0, 0, 1), 0.26, budget=1)
    assert [payment.rho for payment in SumJournal(tmp_path).payments] == [0.25, 0.5, 1]
    (tmp_path / JOURNAL).write_bytes((tmp_path / JOURNAL).read_bytes()[:-5])
    with pytest.raises(ccwf.Error, match="damaged"):
        SumJournal(tmp_path)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"cost": None}, "must declare its whole cost"),
        ({"terms": {"clip": 0}}, "`clip` of a private_sum is a number from"),
        ({"terms": {"rho": math.nan}}, "`rho` of a private_sum is a number from"),
        ({"terms": {"shapes": {"x": 3}}}, "a dict from names to the shapes of one row"),
        ({"terms": {"shapes": {}}}, "has 1 to 4,194,304 numbers"),
        ({"terms": {"shapes": {"x": (2**20, 5)}}}, "have 5,242,880"),
    ],
)
def test_wrong_arguments_are_named(options, complaint):
    with pytest.raises(ccwf.Error, match=complaint):
        one_sum(ten_patients, **options)


def test_sites_that_differ_in_the_clip_fail_before_any_input_leaves(sent):
    async def run(self):
        await self.private_sum("s", "rows", shapes={"x": (3,)}, clip=1 + self.sites.index(self.site), rho=1)

    with pytest.raises(ccwf.Error, match="the clip or the rho of a private sum is not the same"):
        run_workflow(workflow(run), functions={"rows": ten_patients}, sites=2)
    assert not [topic for _, _, topic, _ in sent if topic.endswith("input")]


@pytest.mark.parametrize(
    ("of_policy", "of_job", "patients"), [("mrn", None, 2), ("mrn", "ward", 2), (None, "ward", 3), (None, None, 5)]
)
def test_a_tables_ids_come_from_the_policy_or_else_the_job_or_else_the_rows(tmp_path, of_policy, of_job, patients):
    (tmp_path / "t.csv").write_text("MRN,ward,age\n007,a,50\n8,b,61\n7.0,c,52\n,c,70\n007,a,53\n")
    rule = f"{{epsilon: 1000, delta: 0.00001, patient: {of_policy}}}" if of_policy else "false"
    (tmp_path / "policy.yaml").write_text(f"policy:\n  privacy: {rule}\n")

    def rows(value, ctx):
        frame = ctx.table(tmp_path / "t.csv", columns={"age": float}, patient=of_job)
        yield {"age": frame["age"]}, frame.index

    cost = COST if of_policy or of_job else ccwf.PrivacyCost(COST.epsilon, COST.delta, unit="row")
    total = one_sum(rows, cost=cost, policy=tmp_path / "policy.yaml", terms={"shapes": None})
    assert total["patients"] == pytest.approx(2 * patients, abs=0.5)  # seven standard deviations
