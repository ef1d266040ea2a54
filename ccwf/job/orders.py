"""The order for a job: what its submitter signs."""

import uuid
from collections.abc import Mapping

from ..workflow.job import Job
from ..workflow.protocol import Order
from .spec import JobSpec


def make_order(spec: JobSpec, bundle: str, overrides: Mapping[str, str], sites: tuple[str, ...]) -> Order:
    # A strict workflow needs the very sites that it names, so any strict one makes the job wait for all.
    quorum = max(workflow.controller.min_clients or len(sites) for workflow in spec.workflows)
    job = str(uuid.uuid4())
    return Order(job, spec.name, bundle, dict(overrides), sites, quorum, spec.seed, spec.overrides, layout=spec.layout)


def job_of(spec: JobSpec, id: str, sites: tuple[str, ...]) -> Job:
    """What a job process makes of the order and its own copy of the folder."""
    return Job(
        id=id,
        folder=spec.folder,
        sites=sites,
        seed=spec.seed,
        model=spec.model,
        executor=spec.executor,
        params=spec.params,
        workflows=spec.workflows,
    )
