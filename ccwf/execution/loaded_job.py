"""A job as every participant derives it from the signed order and bundle."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import ProtocolError
from ..protocol.messages import View
from ..protocol.order import StartingModel
from ..protocol.plan import Plan, Workflow, make_plan
from ..tensors.origin import Origin
from ..trust.credentials import SERVER
from ..workflow.context import derive_seed
from ..workflow.executor import Executor
from ..workflow.privacy import PrivacyCost


@dataclass(frozen=True, kw_only=True)
class LoadedJob:
    """Simulated sites share one, so what takes time in the number of sites is done here, and once."""

    id: str = ""
    folder: Path
    sites: tuple[str, ...]
    seed: int
    model: str | None
    executor: Executor | None
    params: dict[str, Any]
    workflows: tuple[Workflow, ...]
    requires: tuple[str, ...] = ()
    """The packages that each site must have, as pip writes them."""
    table: str | None = None
    buffers: tuple[str, ...] = ()
    """Patterns for the names of tensors that are averaged plainly."""
    local: tuple[str, ...] = ()
    """Patterns for the names of tensors that never leave a site."""
    bundle: str = ""
    """The hash of the job's folder."""
    start_from: StartingModel | None = None
    """The other job's model whose values the first model gets."""
    stateless: bool = False
    """Whether its scripts carry nothing from round to round."""
    attempt: int = 0
    """How often it has been resumed."""
    reopenings: int = 0
    """How often admins have allowed it to go back into a workflow that had ended."""
    from_first_release: bool = False
    """Whether release 0.1.0 began it, which did not note that a site with its own `submit_model` had trained."""
    _checked: list[View] = field(default_factory=list)

    @cached_property
    def plans(self) -> tuple[Plan, ...]:
        return tuple(make_plan(index, workflow, self.sites, self.seed) for index, workflow in enumerate(self.workflows))

    @property
    def secure(self) -> bool:
        """Whether the job says `secure: true`."""
        return any(workflow.controller._secure for workflow in self.workflows)

    @cached_property
    def privacy(self) -> tuple[PrivacyCost, ...]:
        """What each workflow costs in differential privacy. It is empty unless the job is private."""
        return tuple(plan.privacy for plan in self.plans if plan.privacy)

    def alone_index(self, workflow: int) -> int | None:
        """The index itself if that workflow trains alone, and None for the others, which share a site's state."""
        return workflow if self.workflows[workflow].controller._trains_alone else None

    def stage(self, workflow: int) -> int:
        """A number that changes where a workflow that trains alone begins, and where it ends."""
        alone = [each.controller._trains_alone for each in self.workflows[: workflow + 1]]
        return 2 * sum(alone) - alone[-1]

    def first_model_seed(self, workflow: int, site: str) -> int | None:
        """For a workflow that trains alone, the `ctx.seed` with which the rest of the job builds its first model."""
        joint = (plan for plan in self.plans if self.alone_index(plan.index) is None)
        first = next((plan for plan in joint if "train" in self.workflows[plan.index].controller.needs()), None)
        if first is None or self.alone_index(workflow) is None:
            return None
        if site == self.plans[workflow].starter:
            site = SERVER if first.on_server else first.starter or first.participants[0]
        return derive_seed(self.seed, first.name, first.start_round, site)

    def own_modules(self) -> dict[str, ModuleType]:
        """Those of `sys.modules` that were imported from the job's folder."""
        folder = self.folder.resolve()
        return {name: module for name, module in list(sys.modules.items()) if _is_from(folder, module)}

    @contextmanager
    def modules_set_aside(self) -> Iterator[None]:
        """Within the block the job's modules are imported anew, so their variables hold nothing from before."""
        earlier = self.own_modules()
        for name in earlier:
            del sys.modules[name]
        try:
            yield
        finally:
            for name in self.own_modules():
                del sys.modules[name]
            sys.modules.update(earlier)

    def origin(self, round: int) -> Origin:
        """What the file of the model from that round says of itself."""
        return Origin(self.id, round, self.bundle)

    def check_view(self, view: View) -> Plan:
        """The server may say who is absent, and nothing else that the signed job does not."""
        if view.workflow >= len(self.plans):
            raise ProtocolError("the server named a workflow that the signed job does not have")
        plan = self.plans[view.workflow]
        if self._checked and self._checked[0] is view:
            return plan
        if view.live != tuple(s for s in plan.participants if s in view.members) or len(view.live) < plan.quorum:
            raise ProtocolError("the server named other participants than the signed job allows")
        earlier = self.plans[: view.workflow + 1]
        holders = {site for before in earlier for site in (*before.participants, *[SERVER] * before.on_server)}
        if any(not holders.issuperset(checkpoint.holders) for checkpoint in view.checkpoints()):
            raise ProtocolError("the server named a checkpoint at someone who took no part")
        if view.results.keys() - {name for before in earlier for name in before.result_names}:
            raise ProtocolError("the server named a result that the signed job does not have")
        if len(view.reopened) > self.reopenings:
            raise ProtocolError("the server went back into a workflow that had ended, and no admin has signed that")
        self._checked[:] = [view]
        return plan


def _is_from(folder: Path, module: object) -> bool:
    # Going around attribute lookup keeps a library's lazy module from loading itself.
    names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
    spec = names.get("__spec__")
    if spec is None or names.get("__name__") == "__main__":
        return False
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or ()
    return any(Path(place).resolve().is_relative_to(folder) for place in places)
