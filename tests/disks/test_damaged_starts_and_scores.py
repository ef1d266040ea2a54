"""Damage to the files that the jobs of stored_files.py do not have. tests/tensors/test_frozen.py has frozen parts."""

import asyncio

import pytest
from msgspec import structs

import ccwf
from ccwf.errors import Error, NotAuthorized
from ccwf.runtime.sums.outbox import Outbox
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
