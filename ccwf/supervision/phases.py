"""The phases of a workflow at the server, and what moves it from one to the next."""

from enum import Enum, auto


class Phase(Enum):
    """How far a workflow has got. A new view repeats work within a phase, and never goes back to an earlier one."""

    NEW = auto()
    CONFIGURING = auto()  # the sites load the job and answer the config task
    RUNNING = auto()  # the sites run the workflow and commit its rounds
    CLOSING = auto()  # the result sites write their files
    ENDING = auto()  # the end task is out, after a success or a failure
    OVER = auto()


class Milestone(Enum):
    """What ends a phase. `Supervisor._milestone_reached` has the exact conditions."""

    BEGUN = auto()
    SITES_CONFIGURED = auto()
    WORK_DONE = auto()
    FILES_WRITTEN = auto()
    END_ANSWERED = auto()
    FAILED = auto()


PHASE_TRANSITIONS: dict[Phase, dict[Milestone, Phase]] = {
    Phase.NEW: {
        Milestone.BEGUN: Phase.CONFIGURING,
    },
    Phase.CONFIGURING: {
        Milestone.SITES_CONFIGURED: Phase.RUNNING,
        Milestone.FAILED: Phase.ENDING,
    },
    Phase.RUNNING: {
        Milestone.WORK_DONE: Phase.CLOSING,
        Milestone.FAILED: Phase.ENDING,
    },
    Phase.CLOSING: {
        Milestone.FILES_WRITTEN: Phase.ENDING,
        Milestone.FAILED: Phase.ENDING,
    },
    Phase.ENDING: {
        Milestone.END_ANSWERED: Phase.OVER,
        Milestone.FAILED: Phase.ENDING,  # such as when a site refuses the end task
    },
    Phase.OVER: {},
}
