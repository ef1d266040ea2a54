"""Inputs for a supervisor in any order, also such as no working site would send."""

import ccwf
from ccwf.protocol.messages import FINISHED, Answer, Commit, Copied, Died, End, Report
from ccwf.protocol.plan import Workflow, make_plan
from ccwf.supervision.commands import Send
from ccwf.supervision.inputs import AbortRequested, Arrived, Begin, Connectivity, Received, Tick

SITES = ("a", "b", "c", "d", "e")


class WithHooks(ccwf.ServerSideController):
    def process_config_reply(self, site, reply): ...
    def client_started(self, site): ...
    def is_sub_flow_done(self, reports): ...


def random_plan(rng, progress_timeout=None):
    kind = rng.choice([ccwf.ServerSideController, WithHooks])
    controller = kind(
        num_rounds=5,
        min_clients=rng.choice([0, 2, 2, 3]),
        participating_clients=SITES[:4],
        progress_timeout=progress_timeout or rng.choice([100, 3600]),
        starting_client_policy=rng.choice(["ANY", "EMPTY"]),
    )
    return make_plan(0, Workflow("wf", "wf", controller), SITES, 0)


def play(rng, handle, deadline, ledger, steps=150):
    """Give `handle` a series of inputs, with a `Tick` at each deadline. One site is slow. Returns the time."""
    now = 0.0
    tasks = []
    slow = rng.choice(SITES)

    def give(event):
        for command in handle(event, now):
            if isinstance(command, Send) and getattr(command.message, "task", 0):
                tasks.append((command.sites[0], command.message))

    def wait(seconds, silent):
        nonlocal now
        until = now + seconds
        for site in SITES:
            if site != silent:
                give(Received(site, Report(0, ledger.view, ccwf.StatusReport())))
        while deadline() <= until:
            now = max(now, deadline())
            give(Tick())
        now = until

    give(Begin())
    for _ in range(steps):
        if rng.random() < 0.05:
            silent = rng.choice([slow, *SITES])
            for seconds in rng.choice([[1], [6], [50, 50]]):
                wait(seconds, silent)
        elif tasks and rng.random() < 0.6:
            site, task = tasks.pop(rng.randrange(len(tasks)))
            if site == slow and rng.random() < 0.97:
                tasks.append((site, task))
                give(random_input(rng, ledger))
                continue
            error = "no" if rng.random() < (0.2 if isinstance(task, End) else 0.005) else None
            give(Received(site, Answer(task.task, error, accepted=rng.random() > 0.05)))
        else:
            give(random_input(rng, ledger))
    return now


def random_input(rng, ledger):
    site = rng.choice(SITES)
    view = ledger.view - (rng.random() < 0.1)
    round = ledger.checkpoint.round + 1 if ledger.checkpoint else 0
    done = ccwf.StatusReport(action=FINISHED, all_done=True)
    weighted = [
        (20, Received(site, Report(0, view, ccwf.StatusReport(action="training", progress=rng.randrange(3))))),
        (30, Received(site, Report(0, view, done, files={"last": "same" if rng.random() < 0.97 else "other"}))),
        (1, Received("server", Report(0, view, done))),
        (10, Received(site, Commit(view, round, True, round >= 4, ccwf.Round(), second=rng.choice(SITES)))),
        (3, Received(site, Copied(view, round - 1))),
        (3, Received(site, Died("killed", killed=True))),
        (1, Received(site, Died("no room", unfit=True))),
        (1, Received(site, Report(0, view, ccwf.StatusReport(error="no room"), unfit=True))),
        (2, Received(site, Report(0, view, ccwf.StatusReport(), frozen=True))),
        (3, Received(site, Died("refused", refused=True))),
        (0.2, Received(rng.choice([site, "server"]), Died("exited"))),
        (10, Arrived(site, again=rng.random() < 0.7)),
        (10, Connectivity(site, rng.random() < 0.6)),
        (0.2, AbortRequested("enough")),
    ]
    weights, inputs = zip(*weighted, strict=True)
    return rng.choices(inputs, weights)[0]
