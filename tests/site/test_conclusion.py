import msgspec
import pytest

from ccwf.errors import NotAuthorized
from ccwf.protocol.messages import CheckpointRef, View
from ccwf.site.conclusion import Conclusion, after_view


def closing(**rounds):
    results = {name: CheckpointRef(1, round, b"", ()) for name, round in rounds.items()}
    return View(2, 0, ("a",), None, results, True, {}, ())


@pytest.mark.parametrize(("best", "rounds"), [("[1, 0]", {"last": 3, "best": 0}), ("null", {"last": 3})])
def test_a_conclusion_that_was_stored_with_last_and_best_as_fields_still_binds(best, rounds):
    stored = msgspec.json.decode(f'{{"workflow": 0, "last": [1, 3], "best": {best}}}', type=Conclusion)
    assert after_view(stored, closing(**rounds)) == stored
    assert msgspec.json.decode(msgspec.json.encode(stored), type=Conclusion) == stored
    with pytest.raises(NotAuthorized):
        after_view(stored, closing(last=3, best=1))
