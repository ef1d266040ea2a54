"""A workflow's arguments, resolved against the job's sites. The server and every site arrive at the same plan."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from ..errors import suggest
from ..workflow.context import derive_seed
from ..workflow.server_controller import ServerSideController

NOBODY = "@none"
HOOKS = ("prepare_config", "process_config_reply", "client_started", "sub_flow", "is_sub_flow_done")


class Workflow(NamedTuple):
    name: str
    use: str
    controller: ServerSideController


class Plan(Struct, frozen=True, kw_only=True, dict=True):
    """All that the server's daemon knows of a workflow, since it loads no job code."""

    index: int
    name: str
    use: str
    prefix: str
    participants: tuple[str, ...]
    starter: str | None
    result_sites: tuple[str, ...]
    start_round: int
    num_rounds: int
    private: bool
    on_server: bool
    min_clients: int
    configure_timeout: float
    start_timeout: float
    end_timeout: float
    report_interval: float
    progress_timeout: float
    hooks: tuple[str, ...]
    """Those that the controller overrides. The others need no call."""

    @cached_property
    def members(self) -> frozenset[str]:
        return frozenset(self.participants)

    @cached_property
    def keepers(self) -> frozenset[str]:
        return frozenset(self.result_sites)

    @property
    def quorum(self) -> int:
        return self.min_clients or len(self.participants)

    def starter_among(self, live: Sequence[str]) -> str | None:
        return self.starter if self.starter is None or self.starter in live else live[0]


def make_plan(index: int, workflow: Workflow, sites: Sequence[str], seed: int) -> Plan:
    name, use, c = workflow
    participants = _in_site_order(c.participating_clients or sites, sites)
    if c.site_order == "listed" and c.participating_clients:
        participants = tuple(c.participating_clients)
    starter = c.starting_client or None
    if starter is None and c.starting_client_policy == "ANY":
        starter = participants[0]
    elif starter is None and c.starting_client_policy == "RANDOM":
        starter = random.Random(derive_seed(seed, name, "starting_client")).choice(participants)
    by_policy = {"ALL": participants, "ANY": participants[:1]}.get(c.result_clients_policy, ())
    return Plan(
        index=index,
        name=name,
        use=use,
        prefix=c.task_name_prefix,
        participants=participants,
        starter=starter,
        result_sites=_in_site_order(c.result_clients or by_policy, sites),
        start_round=c.start_round,
        num_rounds=c.num_rounds,
        private=c.private_p2p,
        on_server=c.aggregates_on_server,
        min_clients=c.min_clients,
        configure_timeout=c.configure_task_timeout,
        start_timeout=c.start_task_timeout,
        end_timeout=c.end_workflow_timeout,
        report_interval=c.max_status_report_interval,
        progress_timeout=c.progress_timeout,
        hooks=tuple(hook for hook in HOOKS if getattr(type(c), hook) is not getattr(ServerSideController, hook)),
    )


def faults(c: ServerSideController, sites: Sequence[str] | None) -> Iterator[tuple[str, str]]:
    """Yield (argument, fault) for each rule that spans arguments. `sites` is None while the job's are unknown."""
    participants = c.participating_clients or sites
    yield from _name_faults(c, "participating_clients", sites, "one of the job's sites")
    for argument in ("starting_client", "result_clients", *c.site_arguments):
        if argument not in c.site_arguments or getattr(c, argument) != NOBODY:
            yield from _name_faults(c, argument, participants, "a participant")
    if c.participating_clients and len(set(c.participating_clients)) < 2:
        yield "participating_clients", "participating_clients must name at least 2 sites."
    for argument in ("starting_client", "result_clients"):
        if not getattr(c, argument) and getattr(c, f"{argument}_policy") == "DISALLOW":
            yield f"{argument}_policy", f"{argument}_policy is DISALLOW, so {argument} must be given."
    if c.min_clients == 1:
        yield "min_clients", "min_clients must be 0 (every site, always) or at least 2, not 1."
    elif participants and c.min_clients > len(participants):
        yield "min_clients", f"min_clients is {c.min_clients}, but only {len(participants)} sites take part."
    yield from c.check()


def named_sites(c: ServerSideController) -> set[str]:
    arguments = ("participating_clients", "starting_client", "result_clients", *c.site_arguments)
    return {site for argument in arguments for site in _names(c, argument)} - {NOBODY}


def _names(c: ServerSideController, argument: str) -> list[str]:
    """An argument may hold one name, a list of them, or a mapping from them."""
    value = getattr(c, argument) or []
    return [value] if isinstance(value, str) else list(value)


def _name_faults(
    c: ServerSideController, argument: str, allowed: Sequence[str] | None, role: str
) -> Iterator[tuple[str, str]]:
    known = set(allowed or ())
    for name, count in Counter(_names(c, argument)).items():
        if count > 1:
            yield argument, f"{argument} names {name!r} twice."
        if allowed is not None and name not in known:
            hint = suggest(name, known) or f" They are {', '.join(allowed[:10])}{', ...' * (len(allowed) > 10)}."
            yield argument, f"{argument} names {name!r}, which is not {role}.{hint}"


def _in_site_order(names: Sequence[str], sites: Sequence[str]) -> tuple[str, ...]:
    wanted = set(names)
    return tuple(site for site in sites if site in wanted)
