"""The half of a workflow that runs at each site."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from ..errors import shareable
from .controller_base import ControllerBase
from .records import Score, Update
from .server_controller import ServerSideController

if TYPE_CHECKING:
    from ..tensors.model import Model

Topic: TypeAlias = str | int | tuple[str | int, ...]


class ClientSideController(ControllerBase):
    """Write the algorithm in `run`, from top to bottom.

    When the set of live sites changes, the engine cancels `run` and calls it again with `checkpoint` set. Only what
    was passed to `commit` survives that; messages do not. Wherever a `Model` is expected, a dict of arrays will do.
    """

    site: str
    settings: ServerSideController
    """The workflow's arguments."""
    config: Mapping[str, Any]
    """What the server's `prepare_config` returned."""

    def configure(self) -> Mapping[str, Any]:
        """Called once, before `run`. The server's `process_config_reply` gets what it returns."""
        return {}

    async def run(self) -> None:
        """The workflow ends when this has returned at every site, or at a final commit."""

    async def answer(self, task: str, content: Any) -> Any:
        """Reply to a message from the server's `sub_flow`. An exception becomes the reply's `error`."""
        raise shareable(NotImplementedError(f"{type(self).__name__} does not answer the task {task!r}"))

    async def send(self, to: str | Iterable[str], topic: Topic, value: Any) -> None:
        """Send plain values, arrays, models, updates and scores to any sites, this one too. It waits for nobody."""
        await self._session.send([to] if isinstance(to, str) else list(to), topic, value)

    async def receive(self, topic: Topic, sender: str) -> Any:
        """The next value on `topic` from `sender`."""
        return await self._session.receive(topic, sender)

    async def gather(
        self,
        topic: Topic,
        senders: Iterable[str],
        *,
        enough: int | None = None,
        grace: float = 0,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """One value on `topic` from each of `senders`, in their order.

        It gives up on the rest `grace` seconds after `enough` have come, or after `timeout`. With either of the two
        set, whatever comes on the topic afterwards is dropped.
        """
        if enough is None and timeout is None:
            return {sender: await self.receive(topic, sender) for sender in senders}
        return await self._session.gather_some(topic, list(senders), enough or 0, grace, timeout)

    async def starting_model(self) -> Model:
        """What this call of `run` starts from: the checkpoint's model, the last workflow's, or the job's `model`."""
        return await self._session.starting_model()

    async def best_model(self) -> Model | None:
        """The best model of the job's latest training workflow, if it has one."""
        return await self._session.best_model()

    async def own_model(self) -> Model | None:
        """The model that this site last trained in an earlier workflow. `needs` must list `own_model`."""
        return await self._session.own_model()

    async def train(self, model: Model | Mapping[str, Any], round: int) -> Update:
        return await self._session.train(model, round)

    async def evaluate(self, model: Model | Mapping[str, Any], round: int) -> Score | None:
        """None if the job has no `evaluate`."""
        return await self._session.evaluate(model, round)
