"""What a job with `secure: true` must be like, as far as that shows without running it.

Masks hide one site's input within a sum. They do not hide the difference of two sums, nor a sum in which one site has
nearly all the weight. So each rule here keeps the same sites, enough of them, in every sum of the job.
"""

from collections.abc import Iterator, Sequence

from ..errors import listing
from ..options import override
from ..protocol.plan import Workflow, contributors_of
from ..workflow.executor import Executor
from ..workflow.server_controller import ServerSideController

MIN_CONTRIBUTORS = 3
WITH_TWO = "with two, each could subtract its own input from a sum and see the other's"
_BY_DIFFERENCE = "the difference of their sums would show single sites"


def workflow_faults(name: str, controller: ServerSideController) -> Iterator[tuple[str, str]]:
    """Yield (argument, fault) for what keeps one workflow from being secure. The argument may be empty."""
    if controller._trains_alone:
        why = "it reports each site's own scores, which a secure job keeps at that site"
        yield "", f"{name} cannot be secure: {why}. Leave it out with {override(f'{name}.skip', True)}."
        return
    if reason := _why_never_secure(controller):
        yield "", f"{name} cannot be secure: {reason}. Use swarm, or a workflow that is made of sums."
        return
    for argument, reason in _unfit_arguments(controller):
        yield argument, f"a secure job cannot have {reason}."
    for argument in dict.fromkeys(["participating_clients", controller._contributors_argument]):
        if (named := getattr(controller, argument)) and (isinstance(named, str) or len(set(named)) < MIN_CONTRIBUTORS):
            yield argument, f"a secure job needs at least {MIN_CONTRIBUTORS} {argument}: {WITH_TWO}."


def _why_never_secure(controller: ServerSideController) -> str | None:
    if controller.aggregates_on_server:
        return "it sends the sites' updates to the server"
    if type(controller).sub_flow is not ServerSideController.sub_flow:
        return "its sub_flow lets the server ask single sites through the Grid"
    return controller._never_secure


def _unfit_arguments(controller: ServerSideController) -> Iterator[tuple[str, str]]:
    if not controller.private_p2p:
        yield "private_p2p", "private_p2p: false, since the server could then read the seeds of the masks"
    why = "since a round without a site, beside one with it, shows that site's update"
    if controller.on_error == "absent":
        yield "on_error", f"on_error: absent, {why}. Remove it: an error then fails the job"
    if controller.min_clients:
        yield "min_clients", f"min_clients, {why}. Remove it or set it to 0: the job then needs every site"
    unfit = list(controller._unfit_for_secure())
    yield from unfit
    if not unfit and "own_model" in controller.needs():
        yield "", "a workflow that needs own_model, since a site's own model shows its update"


def cohort_faults(first: Workflow, later: Workflow, sites: Sequence[str] | None) -> Iterator[tuple[str, str]]:
    """Yield (argument of `later`, fault) if its participants or contributors are not those of `first`."""
    participants = [workflow.controller.participating_clients or sites or () for workflow in (first, later)]
    contributors = [contributors_of(w.controller, named) for w, named in zip((first, later), participants, strict=True)]
    for argument, role, (before, now) in (
        ("participating_clients", "participants", participants),
        (later.controller._contributors_argument, "contributors", contributors),
    ):
        if before and now and set(before) != set(now):
            fact = f"{first.name} has {listing(before)}, and {later.name} has {listing(now)}"
            yield argument, f"all workflows of a secure job need the same {role}, or {_BY_DIFFERENCE}: {fact}."
            return


def filter_fault(executor: Executor, sites: Sequence[str]) -> str | None:
    """The fault if the sites have different filters: one that shrinks the others' updates leaves the last in view."""
    first, *others = sites
    filters = executor._filters_of(first)
    if other := next((site for site in others if executor._filters_of(site) != filters), None):
        why = "since the sum would show the site whose update is filtered least"
        return f"a secure job needs the same filters at all sites, {why}. Those of {first} and {other} differ."
    return None
