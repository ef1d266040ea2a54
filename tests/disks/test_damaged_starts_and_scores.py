"""Damage to the files that the jobs of stored_files.py do not have. tests/tensors/test_frozen.py has frozen parts."""

import asyncio

import numpy as np
import pytest
from msgspec import structs

import ccwf
from ccwf.errors import Error, NotAuthorized
from ccwf.execution.calls import Outcome
from ccwf.runtime import alone_models
from ccwf.runtime.sums.outbox import Outbox
from ccwf.runtime.task_state import TaskPosition
from ccwf.tensors.packed import pack
from tests.disks.stored_files import DAMAGES
from tests.starting_models.test_at_sites import LEAD, TwoSites, order_for

each_damage = pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
each_file = pytest.mark.parametrize("file", ["models/last.safetensors", "receipts/last.json"])


@each_damage
@each_file
def test_a_holders_damaged_start_is_mended_or_named(tmp_path, file, damage):
    async def story():
        sites = TwoSites(tmp_path)
        await sites.holder.own_model(order := order_for("ab", start_from=sites.start), LEAD.signer)
        damage(*tmp_path.glob(f"a/*/starts/*/{file}"))
        if file.startswith("receipts"):
            assert (await sites.readiness(order)).state == "ready"
            assert sites.weights(order) == [1, 1]
        else:
            with pytest.raises(NotAuthorized, match=r"cannot get .*(damaged|No such file)") as refusal:
                await sites.readiness(order)
            assert str(tmp_path) not in str(refusal.value)

    asyncio.run(asyncio.wait_for(story(), 20))


@each_damage
@each_file
def test_a_jobs_damaged_start_is_named_and_a_resume_mends_it(tmp_path, file, damage):
    async def story():
        sites = TwoSites(tmp_path)
        await sites.readiness(order := order_for("bc", start_from=sites.start))
        damage(tmp_path / "b" / order.job / "recovery/start" / file)
        with pytest.raises(Error, match="recovery/start, is missing or damaged"):
            sites.weights(order)
        await sites.readiness(structs.replace(order, attempt=1))
        assert sites.weights(order) == [1, 1]

    asyncio.run(story())


@each_damage
def test_a_damaged_first_score_is_named_and_not_replaced(tmp_path, damage):
    Outbox(tmp_path).first_score("best", ccwf.Score({"loss": 1.0}, 10))
    damage(tmp_path / "recovery/scores/best")
    for _ in range(2):
        with pytest.raises(Error, match=r"scores/best is damaged|score of a model is gone"):
            Outbox(tmp_path).first_score("best", ccwf.Score({"loss": 2.0}, 11))


def trained_alone(folder):
    """Keep two rounds, of which the first is the best. Returns a function that reads the model that stands for them."""
    models = alone_models.AloneModels(folder, asyncio.to_thread)
    model = pack({"w": np.arange(100.0)})
    asyncio.run(models.at(TaskPosition(0, 1, {}, 0)))
    models.note_training(Outcome(model=model))
    for round in (0, 1):
        asyncio.run(models.keep(model, {}, TaskPosition(0, 1, {}, round), best=round == 0))
    return lambda: asyncio.run(alone_models.AloneModels(folder, asyncio.to_thread).chosen({1: 1}))


@each_damage
@pytest.mark.parametrize("file", ["alone-v1-r1", "alone-best-v1-r0"])
def test_a_damaged_model_trained_alone_is_named(tmp_path, file, damage):
    chosen = trained_alone(tmp_path)
    assert chosen().round == 0
    damage(path := tmp_path / "recovery" / file)
    if path.exists() or "best" in file:
        with pytest.raises(Error, match=rf"({file} is damaged|best model .* is missing).* Restore .*backup"):
            chosen()
    else:
        assert chosen().round == 0  # from the round before. A site that goes on trains the missing one again


def test_a_model_trained_alone_in_a_newer_format_is_named(tmp_path, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(alone_models, "FORMAT", alone_models.FORMAT + 1)
        chosen = trained_alone(tmp_path)
    with pytest.raises(Error, match=r"trained alone .*format 2"):
        chosen()
