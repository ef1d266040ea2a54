"""A short record of a supervisor's latest inputs, from which an operator can see how a job got stuck."""

from collections import deque

from ..errors import escaped
from ..protocol.messages import Answer, Commit, Copied, Died, Report
from .inputs import AbortRequested, Arrived, Begin, Connectivity, Fault, Input, Received, Tick
from .phases import Phase

MAX_INPUTS = 100
MAX_ACTION = 100  # characters


class InputHistory:
    """The latest inputs, as one line each.

    The lines go to the server's log, so they hold names, counters and a site's action, but never a metric, a payload
    or an error's text. The inputs themselves are not kept, since one commit can take hundreds of megabytes.
    """

    def __init__(self) -> None:
        self._entries: deque[tuple[float, Phase, str]] = deque(maxlen=MAX_INPUTS)
        self._ends_with_tick = False

    def add(self, event: Input, phase: Phase, now: float) -> None:
        is_tick = isinstance(event, Tick)
        if is_tick and self._ends_with_tick:  # or the ticks of a long wait would push out all that led to it
            self._entries.pop()
        self._ends_with_tick = is_tick
        self._entries.append((now, phase, _summary(event)))

    def lines(self, now: float) -> list[str]:
        """The oldest comes first. Each has its age, and the phase that it arrived in."""
        return [f"{now - then:.1f} s ago, {phase.name.lower()}: {escaped(text)}" for then, phase, text in self._entries]


def _summary(event: Input) -> str:
    match event:
        case Received(site, Report(view=view, status=status)):
            what = "an error" if status.error is not None else status.action[:MAX_ACTION]
            in_round = "" if status.last_round is None else f", round {status.last_round}"
            return f"{site} reported in view {view}{in_round}: {what}"
        case Received(site, Answer() as answer):
            return f"{site} answered task {answer.task}{'' if answer.error is None else ' with an error'}"
        case Received(site, Commit() as commit):
            return f"{site} committed round {commit.round} in view {commit.view}{', finally' if commit.final else ''}"
        case Received(site, Copied(view, round)):
            return f"{site} copied the checkpoint of round {round} in view {view}"
        case Received(site, Died() as died):
            return f"{site} refused the job" if died.refused else f"the job process of {site} died"
        case Connectivity(site, connected):
            return f"{site} is {'connected' if connected else 'not connected'}"
        case Arrived(site, again):
            return f"{site} joined{' again' if again else ''}"
        case Fault(site):
            return f"a fault was found at {site}"
        case Begin():
            return "the workflow began"
        case AbortRequested():
            return "an abort was asked for"
    return "the timeouts were checked"
