"""A workflow's arguments, resolved against the job's sites. The server and every site arrive at the same plan."""

import random
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import Struct

from ..workflow.privacy import PrivacyCost
from ..workflow.server_controller import ServerSideController
from .results import MODELS, output_name

HOOKS = ("prepare_config", "process_config_reply", "client_started", "sub_flow", "is_sub_flow_done")


class Workflow(NamedTuple):
    """One entry of a job's `workflows`: its name, its `use`, and the server controller made from its arguments."""

    name: str
    use: str
    controller: ServerSideController
    params: Mapping[str, Any] = {}
    """The workflow's own params, which its tasks get in place of the job's."""

    def params_over(self, job_params: Mapping[str, Any]) -> dict[str, Any]:
        """The params of this workflow's tasks. They share their values with `job_params`."""
        return _laid_over(job_params, self.params)


def _laid_over(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Both mappings' entries, with those of `upper` winning. Two mappings under one key are merged in the same way."""
    merged = dict(lower)
    for key, value in upper.items():
        both_are_mappings = isinstance(value, Mapping) and isinstance(lower.get(key), Mapping)
        merged[key] = _laid_over(lower[key], value) if both_are_mappings else value
    return merged


class Plan(Struct, frozen=True, kw_only=True, dict=True):
    """A workflow's arguments as plain values, with every choice of sites made.

    It is all that the server's daemon knows of the workflow, since that loads no job code. The server sends it in
    `Configure`, and a site refuses it unless it equals the one that the site derives from the signed job.
    """

    index: int
    name: str
    use: str
    prefix: str
    participants: tuple[str, ...]
    starter: str | None
    result_sites: tuple[str, ...]
    start_round: int
    num_rounds: int
    expected_rounds: int | None = None
    """What progress shows in place of `num_rounds`, if that is only a bound. 0 if nobody knows."""
    private: bool
    """Whether messages between sites are sealed: the argument `private_p2p`."""
    on_server: bool
    """Whether the server's job process aggregates, and so sees the models."""
    copies_checkpoints: bool = True
    """False if no site may have a checkpoint but the one that has committed it."""
    min_clients: int
    """0 in a strict workflow, which needs all of its participants."""
    absent_on_error: bool = False
    """Whether the workflow says `on_error: absent`."""
    configure_timeout: float
    start_timeout: float
    end_timeout: float
    report_interval: float
    progress_timeout: float
    hooks: tuple[str, ...]
    """The hooks that the controller overrides. The server need not call the others."""
    secure: bool = False
    """Whether the job says `secure: true`. It is the same in all of a job's plans."""
    contributors: tuple[str, ...] = ()
    """In a secure job, the participants whose data goes into the sums. They are the same in all of its plans."""
    privacy: PrivacyCost | None = None
    """What the workflow costs in differential privacy. Either all of a job's plans have a cost, or none."""

    @cached_property
    def members(self) -> frozenset[str]:
        return frozenset(self.participants)

    @cached_property
    def keepers(self) -> frozenset[str]:
        return frozenset(self.result_sites)

    @property
    def result_names(self) -> tuple[str, ...]:
        """The names that results may have. A site writes no others, so a server cannot fill its disk with files."""
        return (*MODELS, output_name(self.index))

    @property
    def quorum(self) -> int:
        return self.min_clients or len(self.participants)

    def tolerates_faults_of(self, site: str) -> bool:
        """Whether this is a tolerant workflow, and `site` one of its participants."""
        return self.min_clients > 0 and site in self.members

    def starter_among(self, live: Sequence[str]) -> str | None:
        """The site that gets the start task in a view. The first live site stands in for a starter that is not live."""
        return self.starter if self.starter is None or self.starter in live else live[0]


def make_plan(index: int, workflow: Workflow, sites: Sequence[str], seed: int) -> Plan:
    controller = workflow.controller
    participants = _participants(controller, sites)
    result_sites_by_policy = {"ALL": participants, "ANY": participants[:1]}.get(controller.result_clients_policy, ())
    return Plan(
        index=index,
        name=workflow.name,
        use=workflow.use,
        prefix=controller.task_name_prefix,
        participants=participants,
        starter=_starter(workflow, participants, seed),
        result_sites=_in_site_order(controller.result_clients or result_sites_by_policy, sites),
        start_round=controller.start_round,
        num_rounds=controller.num_rounds,
        expected_rounds=controller._expected_rounds(),
        private=controller.private_p2p,
        on_server=controller.aggregates_on_server,
        copies_checkpoints=controller._copies_checkpoints,
        min_clients=controller.min_clients,
        absent_on_error=controller.on_error == "absent",
        configure_timeout=controller.configure_task_timeout,
        start_timeout=controller.start_task_timeout,
        end_timeout=controller.end_workflow_timeout,
        report_interval=controller.max_status_report_interval,
        progress_timeout=controller.progress_timeout,
        hooks=tuple(hook for hook in HOOKS if _overrides(controller, hook)),
        secure=controller._secure,
        contributors=contributors_of(controller, participants) if controller._secure else (),
        privacy=privacy_of(controller),
    )


def privacy_of(controller: ServerSideController) -> PrivacyCost | None:
    """A checked workflow's cost, in floats. A whole number would be signed with other bytes than it is read with."""
    cost = controller.privacy_cost()
    return None if cost is None else PrivacyCost(float(cost.epsilon), float(cost.delta), cost.unit)


def contributors_of(controller: ServerSideController, participants: Sequence[str]) -> tuple[str, ...]:
    """The sites whose data goes into a workflow's sums. `participants` is empty while they are unknown."""
    named = getattr(controller, controller._contributors_argument)
    if isinstance(named, str):  # which stands for nobody
        return ()
    return _in_site_order(named, participants or named) if named else tuple(participants)


def _participants(controller: ServerSideController, sites: Sequence[str]) -> tuple[str, ...]:
    if controller.site_order == "listed" and controller.participating_clients:
        return tuple(controller.participating_clients)
    return _in_site_order(controller.participating_clients or sites, sites)


def _starter(workflow: Workflow, participants: Sequence[str], seed: int) -> str | None:
    controller = workflow.controller
    if controller.starting_client:
        return controller.starting_client
    if controller.starting_client_policy == "ANY":
        return participants[0]
    if controller.starting_client_policy == "RANDOM":
        from ..workflow.context import derive_seed  # late, since `ccwf check` needs nothing else of that module

        return random.Random(derive_seed(seed, workflow.name, "starting_client")).choice(participants)
    return None


def _overrides(controller: ServerSideController, hook: str) -> bool:
    return getattr(type(controller), hook) is not getattr(ServerSideController, hook)


def _in_site_order(names: Sequence[str], sites: Sequence[str]) -> tuple[str, ...]:
    wanted = set(names)
    return tuple(site for site in sites if site in wanted)
