"""No damage to a site's journal or outbox gets it to give a sum a second input."""

from pathlib import Path

import numpy as np
import pytest

from ccwf.errors import Error
from ccwf.runtime.sums.outbox import Outbox, StoredInput, UpdateKey, UpdateStamp
from ccwf.storage.sum_journal import JOURNAL, CohortEntry, ReleaseEntry, Slot, SumJournal, begin_journal
from tests.disks.stored_files import DAMAGES

COHORT = CohortEntry(("a", "b", "c"), {})
SLOT = Slot(0, 3, 0)


def give_input(folder, value):
    outbox = Outbox(folder)
    outbox.store(SLOT, StoredInput(b"context", b"origin", np.full(8, value, np.uint8)))
    outbox.release(SLOT, b"context", COHORT)


def give_update(folder, value):
    outbox = Outbox(folder)
    checksum = outbox.store_update(UpdateKey(0, 3, 0), SLOT, True, value, [])
    outbox.release_from_update(SLOT, b"context", COHORT, UpdateStamp(checksum, has_data=True))


def test_a_journal_that_is_cut_anywhere_or_has_any_digit_of_an_entry_changed_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    give_input(tmp_path, 1)
    whole = (tmp_path / JOURNAL).read_bytes()
    digits = [at for at in range(whole.index(b"\n"), len(whole)) if whole[at : at + 1].isdigit()]
    for text in [*(whole[:at] for at in range(len(whole))), *(whole[:at] + b"1" + whole[at + 1 :] for at in digits)]:
        (tmp_path / JOURNAL).write_bytes(text)
        with pytest.raises(Error, match=r"sums\.jsonl is damaged"):
            give_input(tmp_path, 2)


def test_an_entry_counts_although_a_crash_has_kept_it_out_of_the_checksum(tmp_path):
    begin_journal(tmp_path)
    head = (tmp_path / JOURNAL).read_bytes()
    give_input(tmp_path, 1)
    with (tmp_path / JOURNAL).open("r+b") as file:
        file.write(head)
    journal = SumJournal(tmp_path)
    assert journal.released == SLOT
    journal.add(ReleaseEntry(Slot(0, 4, 0)))
    assert (SumJournal(tmp_path).cohort, SumJournal(tmp_path).released) == (COHORT, (0, 4, 0))


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
@pytest.mark.parametrize("give", [give_input, give_update])
def test_a_damaged_file_of_the_outbox_is_neither_used_nor_replaced(tmp_path, give, damage):
    give(tmp_path, 1)
    (path,) = tmp_path.glob("recovery/outbox/*")
    damage(path)
    with pytest.raises(Error, match=r"second (input|one)|not the one"):
        give(tmp_path, 2)
    if damage is not Path.unlink:
        with pytest.raises(Error, match=rf"{path.name} is damaged"):
            Outbox(tmp_path).read_update(UpdateKey(0, 3, 0)) or Outbox(tmp_path).release(SLOT, b"context", COHORT)
