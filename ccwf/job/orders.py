"""The order for a job: what its submitter signs."""

import uuid
from collections.abc import Mapping

from ..workflow.protocol import Order
from .spec import JobSpec


def make_order(spec: JobSpec, bundle: str, overrides: Mapping[str, str], sites: tuple[str, ...]) -> Order:
    # A strict workflow needs the very sites that it names, so any strict one makes the job wait for all.
    quorum = max(workflow.controller.min_clients or len(sites) for workflow in spec.workflows)
    return Order(str(uuid.uuid4()), spec.name, bundle, dict(overrides), sites, quorum, spec.seed, spec.overrides)
