"""Which commit each of a workflow's results stands for. The ledger applies these rules, and knows no name itself."""

from collections.abc import Mapping

from ..protocol.messages import CheckpointRef, Commit
from ..protocol.results import BEST, LAST, output_name, outputs_before


def results_after(
    commit: Commit, checkpoint: CheckpointRef, before: Mapping[str, CheckpointRef], workflow: int
) -> dict[str, CheckpointRef]:
    """The results of the workflow with that index once it has made `commit`, whose files are `checkpoint`.

    Different sites commit different rounds, so an earlier round's commit can arrive after a later one's.
    """
    results = dict(before)

    def advance(name: str) -> None:
        if name not in results or checkpoint.round > results[name].round:
            results[name] = checkpoint

    if commit.has_output:
        advance(output_name(workflow))
    if not commit.has_model:
        return results
    record = commit.record
    if record and record.previous and record.previous.best and LAST in results:
        results[BEST] = results[LAST]  # the model before was scored only in this round's training
    advance(LAST)
    if record and record.best:
        advance(BEST)
    return results


def needed_to_run(results: Mapping[str, CheckpointRef], workflow: int) -> list[CheckpointRef]:
    """The results without which that workflow cannot run: the job's `last` model, and the earlier outputs."""
    return [results[name] for name in (LAST, *outputs_before(workflow, results).values()) if name in results]
