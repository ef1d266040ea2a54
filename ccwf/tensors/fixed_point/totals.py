"""What all sites know once the small sum is taken."""

import numpy as np

from ...errors import Error, ProtocolError
from ..average import Floats
from ..entries import is_known_buffer, mark_buffers
from ..layout import Layout, Tensor, is_float, layout_of
from .blocks import blocks_of
from .extra_numbers import change_of_numbers, with_mean_change
from .figures import Figures, TensorVote, no_figures


class RoundTotals:
    """The sum of the sites' figures, and the new model's layout, which follows from it.

    The layout is the one that `common_layout` would make of the updates' descriptions.
    """

    def __init__(self, totals: Figures, base: Layout) -> None:
        """`base` is the layout of the model that the round started from."""
        if not are_figures(totals, base):
            raise ProtocolError("the sum of the sites' figures is malformed")
        self._totals = totals
        self.weight = float(totals["weight"])
        self.sites = int(totals["sites"])
        """How many have any weight."""
        if not (self.sites and self.weight):
            raise Error("no site had any examples to train on in this round")
        if 0 < totals["uncounted"] < self.sites:
            raise Error(
                "the updates cannot be weighed, since only some sites gave a number of examples. Give `examples` in "
                "every Result, or NUM_STEPS_CURRENT_ROUND in the `meta` of every FLModel"
            )
        self.blocks = blocks_of(base)
        self.bounds: list[float] = totals["peaks"].tolist()
        """For each block, what no number of the weighted sum of changes exceeds."""
        self.changed = {block.name for block, bound in zip(self.blocks, self.bounds, strict=True) if bound}
        self._votes: dict[str, list[int]] = dict(zip(base.by_name, totals["votes"].tolist(), strict=True))
        self.omitted = {name for name, votes in self._votes.items() if votes[TensorVote.OMITTED]}
        if disputed_names := [name for name in self.omitted if self._votes[name][TensorVote.OMITTED] != self.sites]:
            raise Error(f"some updates leave out tensor {min(disputed_names)!r}, and others have it")
        self.layout = self._new_layout(base)

    def turned_negative(self, name: str) -> bool:
        return self._votes[name][TensorVote.TURNED_NEGATIVE] > 0

    def check_includes(self, own: Figures) -> None:
        """Refuse totals that cannot have this site's own figures in them.

        With smaller ones its integers would wrap around. And a site that votes for all could make any tensor a buffer,
        which neither the strategy nor `clip_norm` would then touch.
        """
        if any((own[name] > self._totals[name]).any() for name in own if name != "extra"):
            raise Error("the sum of the sites' weights and largest changes is less than this site's own")
        unanimous = self._totals["votes"][:, TensorVote.BUFFER] == self.sites
        if own["sites"] and not own["votes"][unanimous, TensorVote.BUFFER].all():
            raise Error("the sum of the sites' figures says that all call a tensor a buffer, and this site does not")

    def _new_layout(self, base: Layout) -> Layout:
        rest: Floats = self._totals["extra"] / self.weight
        tensors = []
        for tensor in base.tensors:
            if tensor.extra_state:
                mean, rest = np.split(rest, [change_of_numbers(tensor, tensor).size])
                tensor = tensor._replace(extra_state=with_mean_change(tensor, mean)) if mean.any() else tensor
            tensors.append(self._as_voted(tensor))
        marked = tuple(mark_buffers(tensors, is_known_buffer))
        return base if marked == base.tensors else layout_of(marked)

    def _as_voted(self, tensor: Tensor) -> Tensor:
        votes = self._votes[tensor.name]
        dtype = tensor.dtype
        if votes[TensorVote.OTHER_DTYPE] and is_float(dtype):
            dtype = "float64" if dtype == "float64" or votes[TensorVote.FLOAT64] else "float32"
        return tensor._replace(
            dtype=dtype,
            tied_to="" if votes[TensorVote.UNTIED] else tensor.tied_to,
            loose_tie=tensor.loose_tie and not votes[TensorVote.UNTIED],
            buffer=tensor.buffer or votes[TensorVote.BUFFER] == self.sites,
            non_finite=tensor.non_finite or votes[TensorVote.NON_FINITE] > 0,
            unchanged=False,
        )


def are_figures(arrays: Figures, model: Layout) -> bool:
    """Whether these have the names, shapes, types and signs of figures for `model`."""
    expected = {name: (array.dtype, array.shape) for name, array in no_figures(model).items()}
    if {name: (array.dtype, array.shape) for name, array in arrays.items()} != expected:
        return False
    return all(np.isfinite(array).all() and (name == "extra" or (array >= 0).all()) for name, array in arrays.items())
