"""Which commit each of a workflow's results stands for. The ledger applies these rules, and knows no name itself."""

from collections.abc import Mapping

from ..protocol.messages import CheckpointRef, Commit
from ..protocol.results import BEST, LAST


def results_after(
    commit: Commit, checkpoint: CheckpointRef, before: Mapping[str, CheckpointRef]
) -> dict[str, CheckpointRef]:
    """A workflow's results once it has made `commit`, whose files are `checkpoint`.

    Different sites commit different rounds, so an earlier round's commit can arrive after a later one's.
    """
    results = dict(before)
    if not commit.has_model:
        return results

    def advance(name: str) -> None:
        if name not in results or checkpoint.round > results[name].round:
            results[name] = checkpoint

    record = commit.record
    if record and record.previous and record.previous.best and LAST in results:
        results[BEST] = results[LAST]  # the model before was scored only in this round's training
    advance(LAST)
    if record and record.best:
        advance(BEST)
    return results


def needed_to_run(results: Mapping[str, CheckpointRef]) -> list[CheckpointRef]:
    """The results without which no workflow can run: it starts from the job's `last` model, if there is one."""
    return [results[LAST]] if LAST in results else []
