"""Where a resumed job goes on: in the workflow that it was in, or in one that had ended. This does no I/O."""

from collections.abc import Collection, Sequence

from ..errors import JobStateError, listing
from ..protocol.changes import LENGTH_ARGUMENTS, Changes, changes_length, in_words
from ..protocol.events import REOPENED, Event, Notice, Status, WorkflowStarted
from ..protocol.messages import Reopening
from ..protocol.order import Order
from ..protocol.plan import Plan
from ..protocol.results import LAST
from ..supervision.commit_ledger import CommitLedger
from ..supervision.workflow_end import EndCause, WorkflowEnd

_NEW_JOB = "To train on, submit a new job with --from"


def needs_plans(ledger: CommitLedger, before: Order, order: Order) -> bool:
    """Whether the job must be loaded before `order` can follow the order `before`."""
    return bool(order.changed_since(before)) or ledger.completed


def resume_ledger(
    ledger: CommitLedger, before: Order, order: Order, plans: Sequence[Plan], *, by: str, now: float
) -> list[Event]:
    """Make the ledger ready for the next attempt, and return what the job's history says of that.

    `plans` follow from `order`, and are empty unless it `needs_plans`. Raises as `plan_to_reopen` does, and then leaves
    the ledger as it was.
    """
    reopened = plan_to_reopen(ledger, before, order, plans)
    changes = in_words(order.changed_since(before))
    detail = f"by {by}{f' with {listing(changes)}' if changes else ''}, after {_last_outcome(ledger)}"
    events: list[Event] = [Notice(now, "resumed", None, None, detail)]
    if reopened is not None:
        undone = [plan.name for plan in plans[reopened.index + 1 : ledger.workflow + 1]]
        round = ledger.go_back_to(reopened.index)
        detail = f"{reopened.name} goes on" + (f", and {listing(undone)} will run again" if undone else "")
        events.append(WorkflowStarted(reopened.name, reopened.use, reopened.start_round, reopened.num_rounds))
        events.append(Notice(now, REOPENED, None, round, detail))
    elif ledger.checkpoint is not None and not ledger.final and ledger.workflow < len(plans):
        plan = plans[ledger.workflow]
        if f"{plan.name}.num_rounds" in order.changed_since(before) and _committed(ledger, plan) == plan.num_rounds:
            ledger.cut_short()
    ledger.reopen()
    return events


def plan_to_reopen(ledger: CommitLedger, before: Order, order: Order, plans: Sequence[Plan]) -> Plan | None:
    """The first ended workflow to which the resume gives more rounds, or None if the job goes on where it was.

    Raises a JobStateError if the resume asks for rounds that cannot be had, or leaves a completed job nothing to do.
    """
    changed = order.changed_since(before)
    # The resume of a job that failed after a stop is for what has failed. One that names a workflow is for that one.
    undoes_stops = ledger.completed and not changes_length(changed)
    found = None
    for plan in plans[: ledger.workflow + 1]:
        if plan.index == ledger.workflow and not ledger.final:
            _check_open_workflow(ledger, plan)
        elif _goes_on(plan, ledger.end_of(plan.index), _lengths_in(changed, plan), undoes_stops=undoes_stops):
            found = plan
            break
    if found is not None:
        _check_reopening(ledger, before, order, found, is_last=found.index == len(plans) - 1)
    elif ledger.completed:
        longest = max(plans, key=lambda plan: plan.num_rounds)
        end = ledger.end_of(longest.index)
        argument = "patience" if end and end.cause is EndCause.OWN_CHOICE else "num_rounds"
        advice = f"To train on, raise {longest.name}.{argument}" if end else _NEW_JOB
        raise JobStateError(f"job {order.job} has completed, and has no rounds left. {advice}.")
    return found


def quorum_of(plans: Sequence[Plan], sites: Sequence[str]) -> int:
    """How many of the job's sites it takes to start these workflows."""
    return max((plan.min_clients or len(sites) for plan in plans), default=len(sites))


def _lengths_in(changes: Changes, plan: Plan) -> list[str]:
    return [argument for argument in LENGTH_ARGUMENTS if f"{plan.name}.{argument}" in changes]


def _goes_on(plan: Plan, end: WorkflowEnd | None, changed: Collection[str], *, undoes_stops: bool) -> bool:
    """Whether a workflow that has ended is to run again, given which of its arguments the resume has `changed`."""
    if end is None:
        if changed:
            raise JobStateError(
                f"{plan.name} cannot go on, since it committed no round or ended under ccwf 0.1.0. {_NEW_JOB}."
            )
        return False
    committed = _committed(end, plan)
    _require_rounds(plan, committed, f"it has committed {committed:,}")
    if plan.num_rounds == committed:
        return False
    if end.cause is not EndCause.OWN_CHOICE:
        return bool(changed) or undoes_stops
    if changed and "patience" not in changed:
        raise JobStateError(
            f"{plan.name} ended by itself after round {end.checkpoint.round}, as it does by patience or stop_at, so "
            f"more rounds would change nothing. If it was patience, raise {plan.name}.patience too."
        )
    return bool(changed)


def _check_open_workflow(ledger: CommitLedger, plan: Plan) -> None:
    if ledger.checkpoint is None:
        return
    committed = _committed(ledger, plan)
    # Else the later workflows would run twice from one commit, and their sums would get a second input.
    if ledger.reopened[-1:] == (Reopening(plan.index, ledger.checkpoint.round + 1),):
        _require_rounds(plan, committed + 1, f"it was reopened after {committed:,}")
    _require_rounds(plan, committed, f"it has committed {committed:,}")


def _check_reopening(ledger: CommitLedger, before: Order, order: Order, plan: Plan, *, is_last: bool) -> None:
    end = ledger.end_of(plan.index)
    assert end is not None
    if order.reopenings <= before.reopenings:  # its signer has not asked for a reopening
        raise JobStateError(f"job {order.job} has completed meanwhile. Resume it again to reopen {plan.name}.")
    if plan.secure and end.cause is EndCause.CUT_SHORT:
        raise JobStateError(
            f"{plan.name} was cut short in round {end.checkpoint.round + 1}, and the sites of a secure job give no "
            f"round a second input. {_NEW_JOB}."
        )
    if plan.secure and not is_last and LAST not in end.produced:
        raise JobStateError(
            f"{plan.name} commits no model, so the workflows after it would make their sums a second time from the "
            "same one, which a secure job refuses."
        )


def _committed(progress: CommitLedger | WorkflowEnd, plan: Plan) -> int:
    """How many rounds the workflow has committed."""
    return progress.checkpoint.round + 1 - plan.start_round if progress.checkpoint else 0


def _require_rounds(plan: Plan, least: int, reason: str) -> None:
    if plan.num_rounds < least:
        raise JobStateError(f"{plan.name}.num_rounds must be at least {least:,}, since {reason}.")


def _last_outcome(ledger: CommitLedger) -> str:
    if ledger.outcome is None:
        return "a crash"
    failure = ledger.outcome.failure
    return f"{failure.status}: {failure.message}" if failure else Status.COMPLETED
