"""Checks of the arguments by which a workflow names sites, such as `result_clients`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ..config.hints import Hints
from ..workflow.server_controller import ServerSideController

NOBODY = "@none"


def faults(
    workflow: ServerSideController, sites: Sequence[str] | None, fewest: int, hints: Hints | None = None
) -> Iterator[tuple[str, str]]:
    """Yield (argument, fault) for each rule that spans arguments.

    `sites` is None while the job's are unknown. There will then be at least `fewest`.
    """
    hints = hints or Hints()
    participants = workflow.participating_clients or sites
    yield from _name_faults(workflow, "participating_clients", sites, "one of the job's sites", hints)
    for argument in ("starting_client", "result_clients", *workflow.site_arguments):
        if argument not in workflow.site_arguments or getattr(workflow, argument) != NOBODY:
            yield from _name_faults(workflow, argument, participants, "a participant", hints)
    least = workflow._min_sites
    if workflow.participating_clients and len(set(workflow.participating_clients)) < least:
        yield "participating_clients", f"participating_clients must name at least {least} sites."
    elif not workflow.participating_clients and (len(sites) if sites else fewest) < least:
        yield "participating_clients", f"this workflow needs at least {least} sites. On one site, use alone."
    for argument in ("starting_client", "result_clients"):
        if not getattr(workflow, argument) and getattr(workflow, f"{argument}_policy") == "DISALLOW":
            yield f"{argument}_policy", f"{argument}_policy is DISALLOW, so {argument} must be given."
    if workflow.min_clients == 1:
        yield "min_clients", "min_clients must be 0 (every site, always) or at least 2, not 1."
    elif participants and workflow.min_clients > len(participants):
        yield "min_clients", f"min_clients is {workflow.min_clients}, but only {len(participants)} sites take part."
    if workflow.on_error == "absent" and not workflow.min_clients and not workflow.secure:
        yield "on_error", "on_error: absent needs min_clients, since a strict workflow leaves no site out of a round."
    yield from workflow._unfit_for_sites(len(participants) if participants else fewest)
    yield from workflow.check()


def named_sites(workflow: ServerSideController) -> set[str]:
    """Every site that an argument of the workflow names."""
    arguments = ("participating_clients", "starting_client", "result_clients", *workflow.site_arguments)
    return {site for argument in arguments for site in _names(workflow, argument)} - {NOBODY}


def _names(workflow: ServerSideController, argument: str) -> list[str]:
    """The sites in an argument, which may hold one name, a list of them, or a mapping from them."""
    value = getattr(workflow, argument) or []
    return [value] if isinstance(value, str) else list(value)


def _name_faults(
    workflow: ServerSideController, argument: str, allowed: Sequence[str] | None, role: str, hints: Hints
) -> Iterator[tuple[str, str]]:
    known = set(allowed or ())
    for name, count in Counter(_names(workflow, argument)).items():
        if count > 1:
            yield argument, f"{argument} names {name!r} twice."
        if allowed is not None and name not in known:
            hint = hints.suggest(name, known) or f" They are {', '.join(allowed[:10])}{', ...' * (len(allowed) > 10)}."
            yield argument, f"{argument} names {name!r}, which is not {role}.{hint}"
