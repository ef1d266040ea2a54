"""Putting the values of another job's model into the first model that this job's code has built.

The code still says what the model is: its tensors and their order, its ties, its buffers, and what stays at a site.
"""

from ..errors import Error, listing
from ..tensors.arrays import are_equal
from ..tensors.entries import Entries
from ..tensors.layout import Layout, Tensor, wider
from ..tensors.local_tensors import local_tensors_in, part_of, with_other_local_tensors
from ..tensors.packed import Packed, copy_into_layout, mark_constants
from .calls import Outcome

_UNFIT = "the starting model does not fit the model that this job's code builds"


def with_starting_values(built: Outcome, start: Entries, were_local: set[str], sets_local: bool) -> Outcome:
    """The outcome of building the first model, with the values of `start`. Raises an Error if those do not fit.

    `were_local` names the tensors that the earlier job kept at this site. The site's local tensors get their values
    only if `sets_local`, since it may have trained them by now.
    """
    shared = built.model
    assert shared is not None
    local = local_tensors_in(built.state)
    if leaving := [repr(name) for name in shared.layout.by_name if name in were_local]:
        raise Error(
            f"the job that made the starting model kept {listing(leaving, 3)} at each site, and this job would send "
            "that to others. Give it the same weights.local"
        )
    if local is None:
        return built._replace(model=_filled(shared.layout, start))
    whole = _filled(Layout([*shared.layout.tensors, *local.values.layout.tensors]), start)
    state = with_other_local_tensors(built.state, local.replaced_from(whole)) if sets_local else built.state
    return built._replace(model=part_of(whole, shared.layout.by_name), state=state)


def _filled(layout: Layout, start: Entries) -> Packed:
    """A model that is described as `layout` is, and has the values of `start`."""
    given = Layout(start.tensors)
    _require_fit(layout, given)
    tensors = [_described(tensor, given.by_name[tensor.name], start) for tensor in layout.tensors]
    return mark_constants(copy_into_layout(Layout(tensors), start.arrays))


def _require_fit(layout: Layout, given: Layout) -> None:
    faults = []
    if lacking := [repr(name) for name in layout.by_name if name not in given.by_name]:
        faults.append(f"it lacks {listing(lacking, 3)}")
    if others := [repr(name) for name in given.by_name if name not in layout.by_name]:
        faults.append(f"it has {listing(others, 3)}, which the code's model lacks")
    if fault := ", and ".join(faults) or layout.difference(given):
        raise Error(f"{_UNFIT}: {fault}")


def _described(own: Tensor, given: Tensor, start: Entries) -> Tensor:
    """The code's description of a tensor, as far as it holds for the given values."""
    if own.tied_to and not are_equal(start.arrays[own.name], start.arrays[own.tied_to]):
        if not own.loose_tie:
            raise Error(f"{_UNFIT}: the code ties {own.name!r} to {own.tied_to!r}, and their values differ")
        own = own._replace(tied_to="", loose_tie=False)
    dtype = wider(own.dtype, given.dtype)  # a job widens a tensor whose training would be rounded away
    return own._replace(dtype=dtype, non_finite=False, extra_state=given.extra_state)
