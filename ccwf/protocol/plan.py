"""A workflow's arguments, resolved against the job's sites. The server and every site arrive at the same plan."""

import random
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from ..workflow.context import derive_seed
from ..workflow.server_controller import ServerSideController
from .results import MODELS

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
    def result_names(self) -> tuple[str, ...]:
        """The names that its results may have. A site writes no others, so a server cannot fill its disk with files."""
        return MODELS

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


def _in_site_order(names: Sequence[str], sites: Sequence[str]) -> tuple[str, ...]:
    wanted = set(names)
    return tuple(site for site in sites if site in wanted)
