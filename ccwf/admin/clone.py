"""Submitting a job that the server holds once more, as a new one."""

import dataclasses
from collections.abc import Callable, Mapping

from msgspec import structs

from ..job.load import load_job
from ..job.orders import make_order
from ..job.signed import as_new_job, left_out_warnings
from ..protocol.cohorts import check_contributors
from .connection import Connection
from .job_code import fetch_bundle, unpacked_for_loading
from .jobs import overview
from .signed import job_to_sign
from .submit import choose_sites_of, send


def clone(connection: Connection, prefix: str, changes: Mapping[str, str], warn: Callable[[str], None]) -> str:
    """Submit the job anew, with `changes` after its own overrides, and return the new id.

    Changes are checked as `submit` checks overrides, so the job's code is fetched for them. `warn` hears the notes.
    """
    job = job_to_sign(connection, prefix)
    old = structs.replace(job.order, cloned_code=not job.has_own_code)
    signer = connection.identity.signer
    if not changes:
        return send(connection, as_new_job(old, signer))
    overrides = {key: text for key, text in old.overrides.items() if key not in changes} | dict(changes)
    sites = old.sites
    left_out = old.left_out
    with unpacked_for_loading(job, fetch_bundle(connection, old), overrides) as folder:
        if "job.sites" in changes:
            sites, left_out = choose_sites_of(load_job(folder, overrides), overview(connection))
        spec = dataclasses.replace(load_job(folder, overrides, sites), name=old.name)
    order = make_order(spec, old.bundle, overrides, sites, signer, old.simulated, left_out, old.start_from)
    order = as_new_job(structs.replace(order, cloned_code=old.cloned_code), signer)
    check_contributors(order)
    new_id = send(connection, order)
    for note in spec.notes:
        warn(note.replace(f"{folder}/", ""))
    for warning in left_out_warnings(order):
        warn(warning.message)
    return new_id
