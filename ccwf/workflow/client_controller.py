"""The half of a workflow that runs at each site."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from ..errors import shareable
from .controller_base import AggregationRequest, ControllerBase, Engine
from .records import Checkpoint, Score, Total, Update
from .server_controller import ServerSideController

if TYPE_CHECKING:
    from ..execution.site_process import SiteProcess
    from ..tensors.arrays import Array
    from ..tensors.model import Model
    from .strategy import Strategy

Topic: TypeAlias = str | int | tuple[str | int, ...]


class SiteEngine(Engine, Protocol):
    """The services that the engine gives to a `ClientSideController`. `ViewSession` in `runtime/` provides them."""

    async def send(self, to: Sequence[str], topic: Topic, value: Any) -> None: ...
    async def receive(self, topic: Topic, sender: str) -> Any: ...
    async def gather_some(
        self, topic: Topic, senders: Sequence[str], *, enough: int | None, grace: float, timeout: float | None
    ) -> dict[str, Any]: ...
    async def sum(self, label: Topic, arrays: Mapping[str, Any]) -> dict[str, Array]: ...
    async def private_sum(
        self, label: Topic, name: str, value: Any, shapes: object, clip: object, rho: object, is_ahead: bool
    ) -> dict[str, Array]: ...
    async def sum_scores(
        self, label: Topic, scores: Mapping[str, Score | None], round: int
    ) -> dict[str, Total | None]: ...
    async def pin(self, name: str, text: str) -> bool: ...
    def is_direct(self, site: str) -> bool: ...
    async def starting_model(self) -> Model: ...
    async def spread_starting_model(self) -> Model: ...
    async def aggregate_in_shards(
        self, request: AggregationRequest, owners: Sequence[str]
    ) -> tuple[Model, dict[str, Score], Model | None]: ...
    async def best_model(self) -> Model | None: ...
    async def own_model(self) -> Model | None: ...
    async def alone_model(self) -> Model | None: ...
    async def keep(self, round: int, model: Model, state: Mapping[str, Any], best: bool) -> None: ...
    async def kept(self) -> Checkpoint | None: ...
    async def train(self, model: Model | Mapping[str, Any], round: int) -> Update: ...
    async def evaluate(self, model: Model | Mapping[str, Any], round: int) -> Score | None: ...
    async def call(self, name: str, value: Any, round: int, *, has_deadline: bool = False) -> Any: ...


class ClientSideController(ControllerBase):
    """The half of a workflow that runs at each site. Subclass it, and write the algorithm in `run`, from top to bottom.

    When the set of live sites changes, the engine cancels `run` and calls it again with `checkpoint` set. Only what
    was passed to `commit` survives that; messages do not. Wherever a `Model` is expected, a dict of arrays will do.
    """

    site: str
    settings: ServerSideController
    """The workflow's arguments."""
    config: Mapping[str, Any]
    """What the server's `prepare_config` returned."""
    min_cell: int
    """The smallest count, other than 0, that this site's policy lets an output show."""
    min_contributors: int
    """The fewest sites with data that this site's policy asks of a total in a secure job."""

    _engine: SiteEngine
    _process: SiteProcess

    def configure(self) -> Mapping[str, Any]:
        """Called once, before `run`. The server's `process_config_reply` gets what it returns."""
        return {}

    async def run(self) -> None:
        """The workflow ends when this has returned at every site, or at a final commit."""

    def _after_run(self) -> None:
        """Called when `run` has returned, failed or been cancelled, to drop what only that call needed."""

    async def answer(self, task: str, content: Any) -> Any:
        """Reply to a message from the server's `sub_flow`. An exception becomes the reply's `error`."""
        raise shareable(NotImplementedError(f"{type(self).__name__} does not answer the task {task!r}"))

    async def send(self, to: str | Iterable[str], topic: Topic, value: Any) -> None:
        """Send plain values, arrays, models, updates and scores to any sites, this one too. Does not wait for them."""
        await self._engine.send([to] if isinstance(to, str) else list(to), topic, value)

    async def receive(self, topic: Topic, sender: str) -> Any:
        """The next value on `topic` from `sender`."""
        return await self._engine.receive(topic, sender)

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

        The wait for the rest ends `grace` seconds after `enough` values have come, or after `timeout`. If `enough` or
        `timeout` is given, whatever comes on the topic afterwards is dropped.
        """
        if enough is None and timeout is None:
            return {sender: await self.receive(topic, sender) for sender in senders}
        return await self._engine.gather_some(topic, list(senders), enough=enough, grace=grace, timeout=timeout)

    async def sum(self, label: Topic, arrays: Mapping[str, Any]) -> dict[str, Array]:
        """The exact element-wise sum of all participants' arrays, as float64 and int64. Every participant calls it.

        With three sites or more and `private_p2p`, each site's arrays are masked. A label is used once between two
        commits. After a recovery, a sum whose inputs have left their sites is made of those inputs again.
        """
        return await self._engine.sum(label, arrays)

    async def private_sum(
        self,
        label: Topic,
        name: str,
        value: Any = None,
        *,
        shapes: Mapping[str, Sequence[int]] | None,
        clip: float,
        rho: float,
    ) -> dict[str, Array]:
        """The sum over all participants' patients, with noise that makes it `rho`-zCDP for each patient, as float64.

        Every participant calls it with the same arguments. `name(value, ctx)` is found as for `call`. It yields pairs:
        a dict of arrays with one row for each example, and the rows' patient ids. `shapes` has the shape of one row of
        each array. With None the arrays are ignored, and the result has the number of "patients".

        Each patient's rows are added up, and shortened to a norm of `clip` over all arrays. Each site adds noise with
        the standard deviation `clip / sqrt(2 * rho)`. `rho` is taken from the workflow's `privacy_cost`.
        Labels and recoveries are as for `sum`, and a sum that is sent again costs nothing. One that `run` makes before
        it first reads `self.rounds` is made once: after a recovery it returns the same total, also for nothing.
        """
        return await self._engine.private_sum(label, name, value, shapes, clip, rho, not self._has_read_rounds)

    async def sum_scores(self, label: Topic, scores: Mapping[str, Score | None], round: int) -> dict[str, Total | None]:
        """The total over all participants of each of `scores`, found by sums, so that nobody sees a site's own.

        Every participant calls it before the round's commit, with the same keys and its own scores or None. Each gets
        the same totals, with None where no site had a score. A secure job withholds what too few sites contribute to.
        """
        return await self._engine.sum_scores(label, scores, round)

    async def pin(self, name: str, text: str) -> bool:
        """Whether `text` is the first that this site has pinned under `name` in the job. Neither leaves the site.

        Unlike state, a pin outlasts every recovery and resume. So it can tell that the inputs of sums have changed.
        """
        return await self._engine.pin(name, text)

    async def aggregate_in_shards(
        self,
        update: Update | None,
        owners: Iterable[str],
        model: Model | None = None,
        *,
        strategy: Strategy | None = None,
        state: Model | None = None,
        clip_norm: float | None = None,
        site_weights: Mapping[str, float] | None = None,
        bits: int | None = None,
    ) -> tuple[Model, dict[str, Score], Model | None]:
        """As `aggregate`, with the same bytes, but each of `owners` combines only its part of the updates.

        Every live site calls this, with its own update or None, and otherwise the same arguments. Each gets the new
        model and the strategy's state. Only the first owner gets the `contributors`, so it is the one to commit.

        With `bits` of 8, 16 or 32, the changes from `model` travel as integers of that width, in both directions.
        """
        request = AggregationRequest(
            updates={} if update is None else {self.site: update},
            model=model,
            strategy=strategy,
            state=state,
            clip_norm=clip_norm,
            site_weights=site_weights or {},
            bits=bits,
        )
        return await self._engine.aggregate_in_shards(request, [owners] if isinstance(owners, str) else list(owners))

    async def starting_model(self, *, shared: bool = False) -> Model:
        """What this call of `run` starts from: the checkpoint's model, the last workflow's, or the job's `model`.

        With `shared`, every live site calls this. The starting site then gets the model, and all help to spread it.
        """
        return await (self._engine.spread_starting_model() if shared else self._engine.starting_model())

    async def best_model(self) -> Model | None:
        """The best model of the job's latest training workflow, if it has one."""
        return await self._engine.best_model()

    async def own_model(self) -> Model | None:
        """The model that this site last trained in an earlier workflow. `needs` must list `own_model`."""
        return await self._engine.own_model()

    async def _alone_model(self) -> Model | None:
        """The best model that this site has trained in an earlier `alone`, or else the last.

        Given this very object, `evaluate` uses the `ctx.state` and the local tensors that were kept with it.
        """
        return await self._engine.alone_model()

    async def _keep_alone(self, round: int, model: Model, state: Mapping[str, Any], *, best: bool) -> None:
        """In `alone`: store a model, `state` and `ctx.state` at this site only. Call it before the commit."""
        await self._engine.keep(round, model, state, best)

    async def _kept_alone(self) -> Checkpoint | None:
        """What this site gave to `_keep_alone` in the last committed round for which it has that."""
        return await self._engine.kept()

    async def train(self, model: Model | Mapping[str, Any], round: int) -> Update:
        """Run the job's `train` at this site, starting from `model`."""
        return await self._engine.train(model, round)

    async def evaluate(self, model: Model | Mapping[str, Any], round: int) -> Score | None:
        """Score `model` with the job's `evaluate` at this site. Returns None if the job has no `evaluate`."""
        return await self._engine.evaluate(model, round)

    async def call(self, name: str, value: Any, round: int) -> Any:
        """Run `name(value, ctx)` of `site_functions` or of the job's module at this site, and return its result.

        Both are plain values, arrays and models. The function gets a `Model` as a dict of arrays. It gives its count,
        which a site's `min_examples` asks for, by returning a dict with the key "examples".
        """
        return await self._engine.call(name, value, round)
