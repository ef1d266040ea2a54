"""The weights that a job's code gets of a model in shared memory. The executor is a thread here."""

import asyncio
import mmap
import os
import signal

import numpy as np
import pytest

from ccwf.execution.calls import Outcome
from ccwf.tensors import copy_on_write
from ccwf.tensors.buffers import LARGE, allocate_shared, descriptor_of
from ccwf.tensors.copy_on_write import map_given
from ccwf.tensors.frozen.split_model import FrozenPart, SplitModel
from ccwf.tensors.layout import Layout, Tensor
from ccwf.tensors.packed import Packed
from tests.execution.test_connection import call, connected

pytestmark = pytest.mark.skipif(not copy_on_write._can_detach(), reason="it takes Linux 5.14")


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    monkeypatch.setattr(copy_on_write, "_pays", True)


class EngineModel:
    """A model in shared memory, which the test can overwrite as an engine does that uses the memory again."""

    def __init__(self, name="w", value=1):
        self.memory = allocate_shared(LARGE + 3)
        self.memory[:] = value
        self.model = Packed(Layout([Tensor(name, "uint8", (LARGE + 3,))]), self.memory[:])

    def as_given(self):
        return Packed(self.model.layout, map_given(descriptor_of(self.memory), self.memory.size))

    def is_seen_through(self, array):
        self.memory[-1] += 1
        seen = array[-1] == self.memory[-1]
        self.memory[-1] -= 1
        return seen


def serve(work, model, calls=1):
    async def main():
        async with connected(lambda server, call: work(call.model.copy()) or Outcome()) as connection:
            for _ in range(calls):
                await connection.request(call(model=model))

    asyncio.run(main())


def test_code_that_only_reads_costs_no_copy_and_code_that_writes_changes_nothing_else():
    engine = EngineModel()
    given = engine.as_given()
    for _ in range(3):
        weights = given.copy()["w"]
        assert engine.is_seen_through(weights)
        assert (weights == 1).all()
        weights[:10] = 7
        assert (given.data == 1).all()
        assert (engine.memory == 1).all()


def test_what_the_code_keeps_does_not_change_when_the_engine_reuses_its_memory():
    engine = EngineModel()
    kept = []

    def work(weights):
        weights["w"][5] = 7
        kept.append(weights["w"][3:])

    serve(work, engine.model)
    engine.memory[:] = 2
    assert kept[0][2] == 7
    assert np.count_nonzero(kept[0] != 1) == 1


@pytest.mark.parametrize("advice", [mmap.MADV_NORMAL, 9999], ids=["ignored, as by QEMU", "unknown to the kernel"])
def test_nor_on_a_system_that_cannot_detach_a_copy(monkeypatch, advice):
    monkeypatch.setattr(copy_on_write, "_MADV_POPULATE_WRITE", advice)
    monkeypatch.setattr(copy_on_write, "_can_detach", copy_on_write._can_detach.__wrapped__)
    engine = EngineModel()
    kept = []
    serve(kept.append, engine.model)
    engine.memory[:] = 2
    assert (kept[0]["w"] == 1).all()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_nor_does_what_a_fork_of_the_code_has():
    engine = EngineModel()
    weights = engine.as_given().copy()["w"]
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os.read(reading, 1)
        os._exit(int((weights != 1).any()))
    del weights
    copy_on_write.detach_copies()
    engine.memory[:] = 2
    os.write(writing, b"x")
    assert os.waitpid(child, 0)[1] == 0
    os.close(reading)
    os.close(writing)


@pytest.mark.parametrize(
    ("habit", "mapped"), [("reads", [True, True]), ("writes", [True, False]), ("keeps", [True, False])]
)
def test_code_that_keeps_or_rewrites_its_weights_gets_plain_copies_from_then_on(habit, mapped):
    engine = EngineModel()
    seen = []
    kept = []

    def work(weights):
        seen.append(engine.is_seen_through(weights["w"]))
        if habit == "writes":
            weights["w"] += 1
        if habit == "keeps":
            kept.append(weights)

    serve(work, engine.model, calls=2)
    assert seen == mapped


def test_a_frozen_part_is_not_copied_either_and_the_tensors_keep_their_order():
    frozen = EngineModel("base", 3)
    changing = EngineModel("adapter", 4)
    part = FrozenPart(frozen.model.layout, frozen.as_given().data, bytes(32))
    layout = Layout([*part.layout.tensors, *changing.model.layout.tensors])
    weights = SplitModel(layout, changing.as_given(), part).copy()
    assert [(name, array[0]) for name, array in weights.items()] == [("base", 3), ("adapter", 4)]
    assert frozen.is_seen_through(weights["base"])
