"""Warnings about the tensors that an update leaves out, where that may not be what the job's author meant."""

from collections.abc import Iterator, Sequence

from ..errors import listing
from ..tensors.frozen.split_model import MIN_FROZEN
from ..tensors.layout import Layout, Tensor
from .local_split import LocalSplit

_STATISTICS = ("running_mean", "running_var")  # BatchNorm's, which training changes in a frozen layer too


def left_out_warnings(left_out: Sequence[str], shared: Layout, split: LocalSplit, *, by_script: bool) -> Iterator[str]:
    """There are none for a frozen base, since to leave that out is how adapters are trained."""
    local = split.local.values.layout.by_name if split.local else {}
    tensors = shared.by_name | local
    returned = sum(tensors[name].nbytes for name in tensors.keys() - left_out)
    if names := _doubtful([tensors[name] for name in left_out if name not in local], returned):
        message = f"updates leave out {names}, so the job's models keep the first values of those tensors"
        advice = ", and every task is given them. To train them at each site, see weights.local"
        yield message if by_script else message + advice
    if names := _doubtful([tensors[name] for name in left_out if name in local], returned):
        yield (
            f"updates leave out {names}, so the sites' models do not have what training makes of those tensors. "
            "Return them with the rest: weights.local keeps them at the site"
        )


def _doubtful(left_out: Sequence[Tensor], returned: int) -> str:
    """List the tensors, but of a frozen base only the statistics. A base is larger than the bytes that are returned."""
    is_base = sum(tensor.nbytes for tensor in left_out) > max(returned, MIN_FROZEN)
    names = [repr(tensor.name) for tensor in left_out if not is_base or tensor.name.endswith(_STATISTICS)]
    return listing(names, limit=3) if names else ""
