"""The half of a workflow that holds its arguments and runs beside the server."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from msgspec import Meta

from ..config.arguments import Configurable
from .privacy import PrivacyCost
from .records import StatusReport

if TYPE_CHECKING:
    from .context import Context
    from .grid import Grid


class ServerSideController(Configurable):
    """The half of a workflow that holds its arguments and its hooks at the server.

    Subclass it, name the other half in `client`, and declare further arguments as annotated attributes.
    Every site builds the same object from the signed job, so arguments never come from the server. The hooks run
    in the server's job process, and an exception in a hook fails the job.
    """

    client: ClassVar[Any] = None
    """The subclass of `ClientSideController` that the sites run."""
    aggregates_on_server: ClassVar[bool] = False
    """Whether `sub_flow` gets models and commits them. Every site's policy must then allow `server_aggregation`."""
    site_arguments: ClassVar[Any] = ()
    """The arguments that name participants, which the engine then checks."""

    num_rounds: Annotated[int, Meta(ge=1, le=10**9)] = 1
    start_round: Annotated[int, Meta(ge=0, le=10**9)] = 0
    task_name_prefix: Annotated[str, Meta(min_length=1)] = "wf"
    participating_clients: list[str] | None = None
    site_order: Literal["job", "listed"] = "job"
    """Whether the participants are in the job's order of sites, or in that of `participating_clients`."""
    starting_client: str | None = None
    starting_client_policy: Literal["ANY", "RANDOM", "EMPTY", "DISALLOW"] = "ANY"
    result_clients: list[str] | None = None
    result_clients_policy: Literal["ALL", "ANY", "EMPTY", "DISALLOW"] = "ALL"
    configure_task_timeout: Annotated[float, Meta(ge=1)] = 300
    start_task_timeout: Annotated[float, Meta(gt=0)] = 10
    end_workflow_timeout: Annotated[float, Meta(ge=1)] = 2
    max_status_report_interval: Annotated[float, Meta(ge=10)] = 90
    progress_timeout: Annotated[float, Meta(ge=5)] = 3600
    # The next two are accepted, since existing jobs set them, and have no effect, since the engine never polls.
    task_check_period: Annotated[float, Meta(gt=0)] = 0.5
    job_status_check_interval: Annotated[float, Meta(gt=0)] = 2
    private_p2p: bool = True
    min_clients: Annotated[int, Meta(ge=0)] = 0
    on_error: Literal["fail", "absent"] = "fail"
    """What an error of the job's code at one site does: it fails the job, or leaves the site out of that round."""

    _never_secure: ClassVar[str | None] = None  # why no arguments can make the workflow fit for a secure job
    _contributors_argument: ClassVar[str] = "participating_clients"  # names the sites whose data goes into its sums
    _copies_checkpoints: ClassVar[bool] = True  # whether other sites may have what one site commits
    _secure_by_default: ClassVar[bool] = False  # whether a job with this built-in workflow is secure unless it says not
    _trains_alone: ClassVar[bool] = False  # from the job's first model, with a `ctx.state` of its own
    _min_sites: ClassVar[int] = 2  # the fewest participants that the workflow can have
    _secure = False  # set where the job is read, before `check`

    @property
    def secure(self) -> bool:
        """Whether the job says `secure: true`. It is a key of the job, and no argument of one workflow."""
        return self._secure

    @property
    def leaves_stragglers(self) -> bool:
        """Whether a round may close without a stuck site. Pooling an AUC then waits only for the sites that scored."""
        return False

    def check(self) -> Iterable[tuple[str, str]]:
        """Yield (argument, fault) for arguments that do not fit together. `ccwf check` shows them."""
        return ()

    def _is_skipped(self) -> bool:
        """Whether the job runs as if it did not list this workflow."""
        return False

    def _expected_rounds(self) -> int | None:
        """For a workflow whose `num_rounds` is only a bound: how many rounds it is likely to have, or else 0."""
        return None

    def _unfit_for_secure(self) -> Iterable[tuple[str, str]]:
        """Yield (argument, words that follow "a secure job cannot have") for the arguments that such a job refuses."""
        return ()

    def _unfit_for_sites(self, participants: int) -> Iterable[tuple[str, str]]:
        """Yield (argument, fault) for arguments that do not suit so many participants."""
        return ()

    def _needs_patient_column(self) -> bool:
        """Whether the workflow reads a table whose column of patient ids each site's policy has to name."""
        return False

    def _check_frozen(self, parameters: list[str]) -> None:
        """Raise an Error if the first model must not be a PyTorch module in which these need no gradient."""

    def foresee(self) -> Iterable[tuple[str, str]]:
        """Yield (argument, warning) for arguments that are sound, but may not do what their author meant."""
        return ()

    def needs(self) -> set[str]:
        """Which of `model`, `train`, `evaluate` and `score` the job must offer; and `own_model`, if sites use it.

        `call:NAME` stands for a function that the sites give to `call`, and `table` for the job's `table`.
        """
        return set()

    def privacy_cost(self) -> PrivacyCost | None:
        """What all of the workflow's private sums cost together, or None if it is not differentially private.

        It must follow from the arguments alone. Each site reserves it from its budget before the job starts.
        """
        return None

    def site_functions(self) -> Mapping[str, Callable[[Any, Context], Any]]:
        """The workflow's own functions for `call`, by name. They run in the executor's process, and need no `executor`.

        Each site makes this mapping from the signed job, and `call` looks here before it looks in the job's module.
        """
        return {}

    def prepare_config(self) -> Mapping[str, Any]:
        """Values for every site's `config`."""
        return {}

    def process_config_reply(self, site: str, reply: Mapping[str, Any]) -> bool:
        """See what a site's `configure` returned. False rejects the site."""
        return True

    def client_started(self, site: str) -> bool:
        """Called when the starting site has acknowledged the start task. False fails the job."""
        return True

    async def sub_flow(self, grid: Grid) -> None:
        """Run beside the sites, once they have started. It is called again after a recovery."""

    def is_sub_flow_done(self, reports: Mapping[str, StatusReport]) -> bool:
        """Asked when a site's report changes and when `sub_flow` returns. True ends the workflow."""
        return False
