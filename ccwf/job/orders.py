"""From a checked job to the order that its submitter signs, and to the job that each participant then runs."""

from collections.abc import Iterator, Mapping

from ..config.arguments import declared
from ..errors import ConfigError
from ..execution.loaded_job import LoadedJob
from ..options import option
from ..protocol.cohorts import check_all_or_none
from ..protocol.order import Order, StartingModel
from ..protocol.plan import contributors_of
from ..protocol.policy import beyond_numbers
from ..trust.certificates import Signer
from .integration import integration_of
from .signed import as_new_job, is_random_id
from .spec import JobSpec

MAX_SETTING = 200  # characters


def make_order(
    spec: JobSpec,
    bundle: str,
    overrides: Mapping[str, str],
    sites: tuple[str, ...],
    submitter: Signer,
    simulated: bool = False,
    left_out: Mapping[str, str] | None = None,
    start_from: StartingModel | None = None,
) -> Order:
    """The unsigned order for a new job. `bundle` is the digest of its folder."""
    if start_from:
        require_can_start_from(spec)
    if start_from and not spec.model and not any("model" in each.controller.needs() for each in spec.workflows):
        raise ConfigError(
            f"the job {spec.name} has no `model` and no workflow that needs one, so it cannot start from any."
        )
    check_workflows_from(start_from, spec, sites)
    # A strict workflow needs the very sites that it names, so any strict one makes the job wait for all.
    quorum = max(workflow.controller.min_clients or len(sites) for workflow in spec.workflows)
    order = Order(
        job="",
        name=spec.name,
        bundle=bundle,
        overrides=dict(overrides),
        sites=sites,
        quorum=quorum,
        seed=spec.seed,
        values=spec.overrides,
        layout=spec.layout,
        settings={_short(key): _short(value) for key, value in _settings(spec)},
        simulated=simulated,
        secure=spec.secure,
        privacy=spec.privacy,
        wait_for_sites=spec.wait_for_sites,
        contributors=declared_contributors(spec, sites),
        start_from=start_from,
        left_out=dict(left_out or {}),
        beyond_numbers=tuple(beyond_numbers(spec.overrides, spec.replaced_more_than_numbers)),
    )
    return as_new_job(order, submitter)


def require_can_start_from(spec: JobSpec) -> None:
    """Raise a ConfigError if the job is private, or if no job of its layout can start from another job's model."""
    if spec.privacy:
        why = "its epsilon would not cover what the other job's model has learnt from the data"
        raise ConfigError(f"{option('--from')} does not work for a private job: {why}.")
    if reason := integration_of(spec.layout).why_no_starting_model:
        raise ConfigError(f"{option('--from')} does not work here: {reason}.")


def check_workflows_from(start: StartingModel | None, spec: JobSpec, sites: tuple[str, ...]) -> None:
    """Enforce the part of protocol/cohorts.py that needs the job's files, since an order names no workflow's sites."""
    if start is None or spec.secure:
        return
    for workflow in spec.workflows:
        controller = workflow.controller
        participants = controller.participating_clients or sites
        check_all_or_none(start.contributors, workflow.name, participants, is_strict=not controller.min_clients)


def declared_contributors(spec: JobSpec, sites: tuple[str, ...]) -> tuple[str, ...]:
    """The order's `contributors`. All workflows of a secure job have the same."""
    if not spec.secure:
        return ()
    controller = spec.workflows[0].controller
    contributors = set(contributors_of(controller, controller.participating_clients or sites))
    return () if contributors == set(sites) else tuple(sorted(contributors))


def _settings(spec: JobSpec) -> Iterator[tuple[str, object]]:
    """The params, and the arguments that are not at their defaults, under the keys that `--set` takes."""
    yield from ((f"params.{key}", value) for key, value in spec.params.items())
    for name, _, controller, params in spec.workflows:
        yield from ((f"{name}.params.{key}", value) for key, value in params.items())
        kind: type = type(controller)
        for key, argument in declared(kind).items():
            if (value := getattr(controller, key)) != argument.default:
                yield f"{name}.{key}", value


def _short(value: object) -> str:
    text = str(value).encode(errors="replace").decode()
    return text if len(text) <= MAX_SETTING else f"{text[: MAX_SETTING - 3]}..."


def job_of(spec: JobSpec, id: str, sites: tuple[str, ...], *, attempt: int) -> LoadedJob:
    """The job as a participant runs it, from the order's id, sites and attempt and its own copy of the folder.

    This is the one place that decides whether a running job dates from release 0.1.0. Such a job resumes to the same
    bytes only if its workflows keep the arguments that they had, and its checkpoints lack some of today's records.
    """
    workflows = spec.workflows
    from_first_release = is_random_id(id)
    if from_first_release:
        workflows = tuple(map(integration_of(spec.layout).as_in_first_release, workflows))
    return LoadedJob(
        id=id,
        folder=spec.folder,
        sites=sites,
        seed=spec.seed,
        model=spec.model,
        executor=spec.executor,
        params=spec.params,
        workflows=workflows,
        stateless=spec.stateless,
        requires=spec.requires,
        table=spec.table,
        buffers=spec.buffers,
        local=spec.local,
        attempt=attempt,
        from_first_release=from_first_release,
    )
