"""`on_error: absent`: a task of the job's code that fails leaves its site out of one round, and the job goes on."""

from collections.abc import Awaitable, Callable

from ..errors import TaskError
from ..workflow.records import TASK_FAILED, Score, Update
from .calls import Call, Outcome, Task

TASKS_OF_A_ROUND = (Task.TRAIN, Task.EVALUATE, Task.SUBMIT_MODEL)
"""The tasks that a round can do without. If another fails, the site is suspended, as for a fault of its machine."""


async def absent_on_error(
    call: Call, run: Callable[[Call], Awaitable[Outcome]], warn: Callable[[str], None]
) -> Outcome:
    """Have `run` do the call. If that fails or its update is refused, warn, and keep the state from before it.

    The outcome's score then says why. The error's text is already in the words that may leave the site.
    """
    try:
        outcome = await run(call)
    except TaskError as error:
        if error.by_disk:  # the engine could not store this round either
            raise
        warn(f"its {call.task} failed, and the round went on without it: {error}")
        return Outcome(score=Score(refused=f"{TASK_FAILED}{error}"), state=call.state)
    if outcome.score.refused is None:
        return outcome
    warn(f"its update was refused, and the round went on without it: {outcome.score.refused}")
    return outcome._replace(state=call.state)


def has_failed(value: object) -> bool:
    """Whether this is the score or update of a task that raised, and not a result that was refused or kept back."""
    score = value.score if isinstance(value, Update) else value
    return isinstance(score, Score) and (score.refused or "").startswith(TASK_FAILED)
