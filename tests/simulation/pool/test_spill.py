import asyncio
from pathlib import Path

import numpy as np

from ccwf.simulation.pool.spill import IN_MEMORY, Spill
from ccwf.tensors.model_files import read_model, write_model
from ccwf.tensors.packed import pack


def test_a_large_update_waits_on_the_disk_for_as_long_as_it_is_needed(tmp_path):
    async def keep_and_load(model):
        kept = await Spill(tmp_path / "spill").keep(model)
        assert [path.stat().st_size for path in (tmp_path / "spill").iterdir()] == [model.layout.nbytes]
        assert (await kept.read(8, 16)).tobytes() == model.data[8:24].tobytes()
        assert (await kept.load()).data.tobytes() == model.data.tobytes()

    asyncio.run(keep_and_load(pack({"w": np.arange(IN_MEMORY)})))
    assert not list((tmp_path / "spill").iterdir())


def test_models_that_are_mapped_hold_no_descriptors(tmp_path):
    async def load_many():
        spill = Spill(tmp_path / "spill")
        kept = [await spill.keep(pack({"w": np.full(IN_MEMORY, number)})) for number in range(50)]
        before = len(list(Path("/dev/fd").iterdir()))
        loaded = [await model.load() for model in kept]
        assert len(list(Path("/dev/fd").iterdir())) <= before
        return loaded

    loaded = asyncio.run(load_many())  # their files are deleted by now
    assert [model.copy()["w"][-1] for model in loaded] == list(range(50))
    assert not loaded[0].data.flags.writeable


def test_a_model_is_not_linked_to_a_file_that_holds_another_by_now(tmp_path):
    spill, old, new = Spill(tmp_path / "spill"), pack({"w": np.zeros(1)}), pack({"w": np.ones(1)})
    writes = [(old, "a"), (old, "b"), (new, "a"), (old, "c")]
    for model, name in writes:
        spill.write_once(model, tmp_path / f"{name}.safetensors", write_model)
    assert [read_model(tmp_path / f"{name}.safetensors")["w"][0] for name in "abc"] == [1, 0, 0]
