"""`sum` in whole jobs: its results, its recovery, and what a curious site can learn with and without each rule."""

import asyncio
import itertools
import math
import os
import random
import shutil
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest
from msgspec import structs

import ccwf
from ccwf.errors import ProtocolError
from ccwf.runtime.checkpoints import Checkpoints
from ccwf.runtime.messenger import Messenger
from ccwf.runtime.sums import outbox, summer
from ccwf.runtime.sums.outbox import Outbox, StoredInput
from ccwf.runtime.sums.pads import Pads
from ccwf.runtime.sums.rings import Ring
from ccwf.runtime.sums.sum_messages import SumMessages
from ccwf.site.job_records import SiteJobRecords
from ccwf.storage.sum_journal import JOURNAL, CohortEntry, ReleaseEntry, Slot, SumJournal
from tests.support.federation import SITES, run_job

COUNTS = {"a": 1000, "b": 200, "c": 30, "d": 4}


def workflow(run, **arguments):
    client = type("Client", (ccwf.ClientSideController,), {"run": run})
    return type("Server", (ccwf.ServerSideController,), {"client": client})(**arguments)


def counting(totals, count=COUNTS.get, pause=0, **arguments):
    """A workflow with one sum in each round. Its last site commits, and `totals` gets what each site was told."""

    async def run(self):
        for round in self.rounds:
            total = await self.sum("count", {"n": count(self.site)})
            totals.append((self.site, round, int(total["n"])))
            await asyncio.sleep(pause)
            if self.site == self.sites[-1]:
                await self.commit(round, None)

    return workflow(run, **arguments)


class Input(NamedTuple):
    site: str
    vector: np.ndarray


@pytest.fixture
def sent(monkeypatch):
    """Each input to a sum, as it leaves its site."""
    inputs = []
    send = Messenger.send

    async def watched(self, to, topic, value, *rest, **options):
        if topic.endswith("masked input"):
            inputs.append(Input(self.site, value[1].copy()))
        await send(self, to, topic, value, *rest, **options)

    monkeypatch.setattr(Messenger, "send", watched)
    return inputs


class Masking(NamedTuple):
    pads: Pads
    context: bytes


@pytest.fixture
def maskings(monkeypatch):
    """Each use of a site's pads."""
    uses = []
    mask = Pads.mask

    def watched(self, part, ring, context, offset=0):
        if part.size:
            uses.append(Masking(self, context))
        mask(self, part, ring, context, offset)

    monkeypatch.setattr(Pads, "mask", watched)
    return uses


def as_number(*vectors):
    """The sum of vectors that each hold one integer."""
    return int(np.concatenate(vectors).view("<i8").sum())


@pytest.mark.parametrize(("sites", "private"), [("abc", True), ("abc", False), ("ab", True)])
def test_every_site_gets_the_exact_sum_and_its_record_says_whether_it_was_masked(sites, private):
    results = {}

    async def run(self):
        rank = self.sites.index(self.site)
        arrays = {
            "seen": [True, rank == 0],
            "exact": [1e30, -1e30, 1.0][rank],
            "bytes": np.full((2, 2), 200, np.uint8),
            "nothing": np.zeros((0, 3)),
            "large": np.full(3000, -0.5, np.float32),  # which is too large to ride in its message
        }
        results[self.site] = await self.sum(("first", 1), arrays if rank else dict(reversed(arrays.items())))
        assert await self.sum("empty", {}) == {}

    outcome = run_job(workflow(run, private_p2p=private), sites=sites, records=True)
    assert outcome.error is None
    size = len(sites)
    expected = {
        "seen": np.array([size, 1]),
        "exact": np.array(size - 2.0),
        "bytes": np.full((2, 2), 200 * size),
        "nothing": np.zeros((0, 3)),
        "large": np.full(3000, -0.5 * size),
    }
    for site, name in itertools.product(sites, expected):
        np.testing.assert_array_equal(results[site][name], expected[name], strict=True)
    what = "sum 1: masked input" if private and size > 2 else "sum 1: unmasked input"
    kind = "masked input" if private and size > 2 else "sum"
    entries = [entry for entry in outcome.sent["b"] if entry.kind == kind and "sum 1" in entry.about]
    assert [(entry.to, entry.about) for entry in entries] == [("a", what), ("a", f"the tensors of {what}")]
    assert entries[1].bytes == 3001 * 32 + 6 * 8


def test_sums_that_are_started_together_are_made_in_turn():
    async def run(self):
        totals = await asyncio.gather(*(self.sum(number, {"n": number}) for number in range(3)))
        assert [total["n"] for total in totals] == [0, 3, 6]

    assert run_job(workflow(run)).error is None


def test_a_label_serves_again_after_a_commit_which_also_deletes_the_inputs():
    totals = []

    async def story(federation):
        def inputs():
            return sorted(path.name for path in federation.directory.glob("b/recovery/outbox/*"))

        await federation.committed(1)
        await asyncio.sleep(5)
        assert inputs() == ["input-0-2-0"]
        await federation.until(lambda: federation.over)
        assert inputs() == []

    assert run_job(counting(totals, pause=10, num_rounds=3), story=story).error is None
    assert sorted(totals) == [(site, round, 1230) for site in SITES for round in range(3)]


@pytest.mark.parametrize(
    ("at_b", "fault"),
    [
        (("count", {"n": math.nan}), "the array 'n' of a sum holds NaN"),
        (("count", {"n": 2.0**126}), "could overflow"),
        (("count", {"n": 1}), "has 'n' of integers with the shape () here, and 'n' of floats with the shape () at a"),
        (("count", {"n": [1.0]}), "with the shape (1,) here"),
        (("count", {}), "has nothing more here"),
        (("other", {"n": 1.0}), "the label of a sum is ('other',) here, and ('count',) at a"),
        ((1.5, {"n": 1.0}), "the label of a sum is text"),
    ],
)
def test_a_faulty_input_fails_the_job_in_its_sites_name_before_any_input_leaves(sent, at_b, fault):
    async def run(self):
        await self.sum(*at_b if self.site == "b" else ("count", {"n": 1.0}))

    error = run_job(workflow(run)).error
    assert (error["site"], sent) == ("b", [])
    assert fault in error["message"]


def test_a_label_is_used_once_in_a_round(sent):
    async def run(self):
        await self.sum("count", {"n": 1})
        await self.sum("count", {"n": 2})

    assert "has been used since the last commit" in run_job(workflow(run)).error["message"]
    assert len(sent) == 3


def test_a_sum_after_the_last_commit_is_refused(sent):
    async def run(self):
        if self.site == "b":
            await self.commit(0, None)
        await self.sum("count", {"n": 1})

    assert "none is left" in run_job(workflow(run)).error["message"]
    assert sent == []


def test_sites_that_fetch_a_large_checkpoint_agree_on_its_digest_with_those_that_hold_it():
    def model(ctx):
        return {"w": np.zeros(50_000, np.float32), "frozen": np.ones(400_000, np.float32), "empty": np.zeros((0, 3))}

    def train(weights, ctx):
        return ccwf.Result(weights={"w": weights["w"] + 1}, examples=1)

    async def run(self):
        for round in self.rounds:
            assert (await self.sum("count", {"n": COUNTS[self.site]}))["n"] == 1234
            if self.site == "a":
                update = await self.train(await self.starting_model(), round)
                await self.commit(round, update.model, state={"large": np.arange(30_000.0)})

    async def story(federation):
        await federation.committed(0)
        federation.crash("c")
        federation.start("c")

    outcome = run_job(workflow(run, num_rounds=3), sites="abcd", model=model, train=train, story=story)
    assert outcome.error is None
    assert "site_restarted" in [event["kind"] for event in outcome.events]


@pytest.mark.parametrize("victim", ["server", "b"])
def test_sums_in_answers_to_a_server_that_commits_are_repeated_with_their_old_inputs(victim):
    totals = []

    class Client(ccwf.ClientSideController):
        async def answer(self, task, content):
            return int((await self.sum("count", {"n": len(totals)}))["n"])

    class Server(ccwf.ServerSideController):
        client = Client
        aggregates_on_server = True

        async def sub_flow(self, grid):
            for round in grid.rounds:
                replies = await grid.send_and_receive([ccwf.Message(site, "count") for site in grid.sites], check=True)
                totals.append((round, replies[0].content))
                await asyncio.sleep(10)
                await grid.commit(round, None)

    async def story(federation):
        await federation.committed(0)
        await asyncio.sleep(5)
        federation.crash(victim)
        federation.start(victim)

    assert run_job(Server(num_rounds=3), story=story).error is None
    assert totals == [(0, 0), (1, 3), (1, 3), (2, 9)]


def test_a_tolerant_workflow_cannot_sum(sent):
    assert "cannot have min_clients" in run_job(counting([], min_clients=2)).error["message"]
    assert sent == []


def test_a_view_without_one_site_is_refused():
    async def story(federation):
        await asyncio.sleep(5)
        role = federation.roles["a"]
        with pytest.raises(ProtocolError, match="other participants"):
            await role._enter(structs.replace(role._parts.view, number=99, live=("a", "b", "c")))

    run_job(counting([], pause=10), sites="abcd", story=story)


def test_the_pads_that_one_site_knows_uncover_no_other_sites_input(sent, maskings):
    assert run_job(counting([])).error is None
    [adder] = [use for use in maskings if not use.pads.with_earlier]
    uncovered = {}
    for (site, vector), seeds in zip(sorted(sent)[1:], adder.pads.with_later, strict=True):
        Pads([], [seeds], {}).mask(vector, Ring(64), adder.context)
        uncovered[site] = vector
    assert as_number(*uncovered.values()) == COUNTS["b"] + COUNTS["c"]
    assert all(abs(as_number(vector)) > 2**24 for vector in uncovered.values())  # but for a chance of 2^-38


# Each attack below is made twice: it fails against the engine as it is, and succeeds once its rule is taken out.
with_and_without_the_rule = pytest.mark.parametrize("guarded", [True, False], ids=["guarded", "rule taken out"])


def learnt(totals):
    """The different totals that the site `a` was told for round 0."""
    return {total for site, round, total in totals if (site, round) == ("a", 0)}


@with_and_without_the_rule
def test_a_later_workflow_cannot_sum_without_one_site(guarded, monkeypatch):
    if not guarded:
        monkeypatch.setattr(outbox, "_check_cohort", lambda journal, cohort: None)
    totals = []
    outcome = run_job(counting(totals), counting(totals, participating_clients=["a", "b", "c"]), sites="abcd")
    assert learnt(totals) == ({1234} if guarded else {1234, 1230})
    assert not guarded or "need the same participants" in outcome.error["message"]


def attack_with_one_more_patient(harm, after_commit=False, **arguments):
    """Once round 0 has been summed, b gains a patient, and all start again after `harm` has been done."""
    counts = dict(COUNTS)
    totals = []

    async def story(federation):
        await asyncio.sleep(5)
        assert learnt(totals) == {1230}
        before = federation.stored
        if after_commit:
            await federation.committed(0)
            await asyncio.sleep(5)
        federation.crash(*SITES, "server")
        counts["b"] += 1
        federation.stored = before
        harm(federation.directory)
        federation.start(*SITES, "server")

    outcome = run_job(counting(totals, counts.get, pause=10, **arguments), story=story)
    return learnt(totals), outcome.error


def forget_what_was_released(monkeypatch):
    for module in (outbox, summer):
        monkeypatch.setattr(module, "is_released", lambda slot, latest: False)


@with_and_without_the_rule
def test_a_restart_repeats_the_old_inputs(guarded, monkeypatch):
    if not guarded:
        forget_what_was_released(monkeypatch)
    assert attack_with_one_more_patient(lambda folder: None) == ({1230} if guarded else {1230, 1231}, None)


def test_an_adder_that_denies_a_repeat_gets_no_second_input(monkeypatch):
    monkeypatch.setattr(summer, "is_released", lambda slot, latest: False)
    totals, error = attack_with_one_more_patient(lambda folder: None)
    assert totals == {1230}
    assert "asked for a second input" in error["message"]


def delete_job(folder):
    for site in SITES:
        SiteJobRecords(lambda site: folder / site).clear(site)


@with_and_without_the_rule
@pytest.mark.parametrize("rollback", [False, True], ids=["delete_job", "rollback"])
def test_no_new_input_replaces_one_that_is_gone(guarded, rollback, monkeypatch):
    if not guarded:
        forget_what_was_released(monkeypatch)
    totals, error = attack_with_one_more_patient(
        (lambda folder: None) if rollback else delete_job, rollback, num_rounds=2
    )
    assert totals == ({1230} if guarded else {1230, 1231})
    assert not guarded or "of round 0 is gone" in error["message"]


@with_and_without_the_rule
def test_a_site_that_has_lost_its_journal_is_refused(guarded, monkeypatch):
    """The adder tells b that the sum is new, and the others that it is a repeat."""
    agree = summer.Summer._agree

    async def lied_to(self, *arguments):
        plan = await agree(self, *arguments)
        return plan._replace(is_repeat=False) if self._messenger.site == "b" else plan

    monkeypatch.setattr(summer.Summer, "_agree", lied_to)
    monkeypatch.setattr(summer.Summer, "_wait_until_all_have_stored", lambda self, messages: asyncio.sleep(0))
    if not guarded:
        monkeypatch.setattr(outbox, "_check_peers", lambda journal, peers: None)
    totals, error = attack_with_one_more_patient(lambda folder: shutil.rmtree(folder / "b"))
    assert totals == ({1230} if guarded else {1230, 1231})
    assert not guarded or (error["site"], "has lost the job's sums.jsonl" in error["message"]) == ("b", True)


@with_and_without_the_rule
def test_a_repeated_round_cannot_make_another_sum(guarded, monkeypatch):
    if not guarded:
        monkeypatch.setattr(outbox, "_check_context", lambda *arguments: None)
    runs = defaultdict(itertools.count)

    async def run(self):
        await self.sum(next(runs[self.site]), {"n": 1})
        await asyncio.sleep(10)

    async def story(federation):
        await asyncio.sleep(5)
        federation.crash("b")
        federation.start("b")

    error = run_job(workflow(run), story=story).error
    assert "is not the one that it was before the recovery" in error["message"] if guarded else error is None


def unbind_pads(monkeypatch):
    monkeypatch.setattr(summer, "pad_context", lambda context, origin: b"the same whatever a site was told")


@with_and_without_the_rule
def test_an_adder_that_tells_the_others_a_total_of_zero_gets_noise_and_not_one_sites_input(guarded, sent, monkeypatch):
    take_vector = SumMessages.take_vector

    async def lied_to(self, step, sender, size):
        context, vector = await take_vector(self, step, sender, size)
        return context, vector * 0 if step == "total" and self._messenger.site != "b" else vector

    async def run(self):
        scale = await self.sum("scale", {"n": 1})
        await self.sum("count", {"n": COUNTS[self.site] * scale["n"] // 3})

    monkeypatch.setattr(SumMessages, "take_vector", lied_to)
    if not guarded:
        unbind_pads(monkeypatch)
    run_job(workflow(run))
    assert len(sent) == 6
    assert (as_number(*(vector for _, vector in sent[3:])) == COUNTS["b"]) != guarded


@with_and_without_the_rule
@pytest.mark.parametrize("forged_at", ["ac", "abc"], ids=["for the others", "after b has sent"])
def test_a_forged_checkpoint_gives_noise_and_not_one_sites_input(guarded, forged_at, sent, monkeypatch):
    """Its scale of 0 makes the inputs 0. If b gets it too, the adder has b repeat its input from before."""
    find = Checkpoints._find
    agree = summer.Summer._agree

    async def forged(self, ref):
        body, models = await find(self, ref)
        return body.replace(b"scale\x01", b"scale\x00") if self._site in forged_at else body, models

    async def only_b_repeats(self, *arguments):
        plan = await agree(self, *arguments)
        return plan._replace(is_repeat=self._rounds.start == 1 and self._messenger.site == "b")

    async def run(self):
        if self.checkpoint is None and self.site == "a":
            await self.commit(0, None, state={"scale": 1})
        if self.checkpoint is None and forged_at == "ac":
            await asyncio.Event().wait()
        scale = self.checkpoint.state["scale"] if self.checkpoint else 1
        await self.sum("count", {"n": COUNTS[self.site] * scale})
        await asyncio.sleep(10)

    async def story(federation):
        await asyncio.sleep(5)
        sent.clear()
        federation.crash("a")
        federation.start("a")

    monkeypatch.setattr(Checkpoints, "_find", forged)
    if forged_at == "abc":  # a and c act as if the adder had held them back the first time
        forget_what_was_released(monkeypatch)
        monkeypatch.setattr(summer.Summer, "_agree", only_b_repeats)
        monkeypatch.setattr(summer.Summer, "_wait_until_all_have_stored", lambda self, messages: asyncio.sleep(0))
    if not guarded:
        unbind_pads(monkeypatch)
    run_job(workflow(run, num_rounds=2), story=story)
    assert len(sent) == 3
    assert (as_number(*(vector for _, vector in sent)) == COUNTS["b"]) != guarded


@pytest.mark.parametrize("seed", range(6))
def test_under_faults_each_slot_gets_one_input_from_each_site_and_no_pad_covers_two(seed, maskings, monkeypatch):
    """No input is the same twice. A process may also die between noting a slot in its journal and sending."""
    chance = random.Random(seed)
    released = defaultdict(set)
    told = defaultdict(set)
    federations = []
    release = Outbox.release

    def watched(self, slot, *arguments):
        stored = release(self, slot, *arguments)
        site = self._directory.name
        released[slot, site].add((stored.context, as_number(stored.vector)))
        if slot == (0, seed % 3, seed % 2) and site == SITES[seed // 2] and federations:
            federations.pop().kill_process(site)
        return stored

    async def run(self):
        for round in self.rounds:
            for number in range(2):
                total = await self.sum(number, {"n": chance.getrandbits(40)})
                told[0, round, number].add(int(total["n"]))
            if self.site == self.sites[round % 3]:
                await self.commit(round, None)

    async def story(federation):
        federations.append(federation)
        for _ in range(2):
            await federation.after_messages(len(federation.network.trace) + chance.randrange(40, 200))
            victim = chance.choice([*SITES, "server"])
            federation.crash(victim)
            federation.start(victim)
        await federation.until(lambda: federation.over)
        if federation.outcome().error:  # a killed process fails a strict job
            federation.resume()

    monkeypatch.setattr(Outbox, "release", watched)
    assert run_job(workflow(run, num_rounds=3), story=story, seed=seed).error is None
    assert (len(told), federations) == (6, [])
    for slot, totals in told.items():
        assert [len(released[slot, site]) for site in SITES] == [1, 1, 1]
        assert totals == {sum(number for site in SITES for _, number in released[slot, site])}
    uses = [(side, seeds, use.context) for use in maskings for side in (0, 1) for seeds in use.pads[side]]
    assert len(uses) == len(set(uses))


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (b'{"format": 99}\n', "has format 99"),
        (b"", "is damaged"),
        (b'{"format": 1}\n', "is damaged"),
        (b'{"format": 1, "id": "x"}\n{"type": "release"}\n', "is damaged"),
        (b"\xff\n", "is damaged"),
    ],
)
def test_a_journal_that_cannot_be_read_is_refused_and_left_alone(tmp_path, text, fault):
    (tmp_path / JOURNAL).write_bytes(text)
    with pytest.raises(ccwf.Error, match=fault):
        Outbox(tmp_path).journal(SITES)
    assert (tmp_path / JOURNAL).read_bytes() == text


def test_an_input_and_the_journal_are_forced_onto_the_disk_before_the_input_is_handed_out(tmp_path, monkeypatch):
    synced = []
    box = Outbox(tmp_path)
    box.journal(SITES)
    monkeypatch.setattr("os.fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    box.store(Slot(0, 0, 0), StoredInput(b"context", b"origin", np.ones(8, np.uint8)))
    box.release(Slot(0, 0, 0), b"context", CohortEntry(SITES, {}))
    files = [tmp_path / "recovery/outbox/input-0-0-0", tmp_path / "recovery/outbox", tmp_path / JOURNAL]
    assert synced[-3:] == [path.stat().st_ino for path in files]


def test_an_entry_that_a_crash_has_cut_short_is_written_over(tmp_path):
    Outbox(tmp_path).journal(SITES).add(ReleaseEntry(Slot(0, 0, 0)))
    with (tmp_path / JOURNAL).open("ab") as file:
        file.write(b'{"type":"release","slot":[0,7,0],"context":"a long text, which is cut short')
    journal = SumJournal(tmp_path)
    assert journal.released == (0, 0, 0)
    journal.add(ReleaseEntry(Slot(0, 1, 0)))
    assert SumJournal(tmp_path).released == (0, 1, 0)


@pytest.mark.parametrize("crashes_after", [[0], [1], [0, 0], [0, 1]])
@pytest.mark.parametrize("pause_first", [False, True], ids=["after the round's sum", "before it"])
def test_sums_ahead_of_the_loop_need_no_guard_against_a_recovery(crashes_after, pause_first):
    told = defaultdict(set)

    async def run(self):
        for name in ("patients", "columns"):
            told[name].add(int((await self.sum(name, {"n": COUNTS[self.site]}))["n"]))
        for round in self.rounds:
            await asyncio.sleep(10 * pause_first)
            told[round].add(int((await self.sum("step", {"n": round}))["n"]))
            await asyncio.sleep(10)
            if self.site == "c":
                await self.commit(round, None)

    async def story(federation):
        for round in crashes_after:
            await federation.committed(round)
            await asyncio.sleep(5)
            federation.crash(*SITES)
            federation.start(*SITES)
        await federation.until(lambda: federation.over)
        assert not list(federation.directory.glob("*/recovery/outbox/*"))

    assert run_job(workflow(run, num_rounds=3), story=story).error is None
    assert told == {"patients": {1230}, "columns": {1230}, 0: {0}, 1: {3}, 2: {6}}
