"""Where the job's code, which has whole models, meets the engine, which has only their shared tensors."""

from collections.abc import Sequence

from ..errors import Error, listing, suggest
from ..tensors.arrays import are_equal
from ..tensors.entries import matcher
from ..tensors.layout import Layout, TensorError
from ..tensors.local_tensors import LocalTensors, part_of
from ..tensors.packed import Packed, Weights


class LocalSplit:
    """The keeper of a site's local tensors during one call.

    It adds them to the model that the job's code is given, and takes them off each model that the code returns. In a
    job without `weights.local`, every model passes as it is.
    """

    def __init__(self, patterns: Sequence[str], local: LocalTensors | None) -> None:
        self._patterns = patterns
        self.local = local
        """As the call has left them so far. None until the site has built the first model."""

    def is_local(self, name: str) -> bool:
        return self.local is not None and name in self.local.values.layout.by_name

    def weights_for_code(self, shared: Packed) -> Weights:
        """A copy of the whole model."""
        if self.local is None:
            return shared.copy()
        matches = matcher(self._patterns)
        for name in shared.layout.by_name:
            if matches(name) or self.is_local(name):
                raise Error(f"the workflow has put {name!r} into a model, but weights.local keeps that at each site")
        weights = shared.copy() | self.local.values.copy()
        return {name: weights[name] for name in self.local.in_order(weights)}

    def whole(self, shared: Packed) -> Packed:
        return shared if self.local is None else self.local.joined_with(shared)

    def split_first_model(self, whole: Packed) -> Packed:
        """Return the shared tensors. The local ones become the site's, unless it has trained its own already."""
        if not self._patterns:
            return whole
        names = local_names(whole.layout, self._patterns)
        if self.local is None:
            self.local = LocalTensors(part_of(whole, names), tuple(whole.layout.by_name))
        return part_of(whole, whole.layout.by_name.keys() - names)

    def split_update(self, trained: Packed) -> Packed:
        """Return the shared tensors, and keep the local ones. Raises a TensorError for an update to be refused."""
        if self.local is None:
            return trained
        shared = self._shared_part(trained)
        self.local = self.local.replaced_from(trained)
        return shared

    def split_submitted_model(self, submitted: Packed) -> Packed:
        """Return the shared tensors. A name that the model lacks is refused: it may be a local tensor's other name."""
        if self.local is None:
            return submitted
        known = set(self.local.order)
        if unknown := [repr(name) for name in submitted.layout.by_name if name not in known]:
            raise Error(
                f"the submitted model has {listing(unknown, 3)}, which the job's model lacks, "
                "so weights.local cannot tell what has to stay at the site. Submit it under the model's names"
            )
        return self._shared_part(submitted)

    def _shared_part(self, model: Packed) -> Packed:
        self._refuse_hidden_tie(model)
        return part_of(model, {name for name in model.layout.by_name if not self.is_local(name)})

    def _refuse_hidden_tie(self, model: Packed) -> None:
        """Refuse a model in which the code has tied a shared tensor to a local one, since that would carry it out.

        A script's tensors come here as copies, so a matrix that has been trained to the very same values counts too.
        """
        views = model.views()
        suspects: dict[tuple[tuple[int, ...], bytes], list[str]] = {}
        for tensor in model.layout.tensors:
            view = views[tensor.name]
            if view.ndim > 1 and view.size and not tensor.unchanged:
                suspects.setdefault((view.shape, view.flat[:16].tobytes()), []).append(tensor.name)
        pairs = [(tensor.name, tensor.tied_to) for tensor in model.layout.tensors if tensor.tied_to]
        for names in suspects.values():
            own = [name for name in names if self.is_local(name) and (views[name] != views[name].flat[0]).any()]
            pairs += [(name, other) for name in own for other in names if not self.is_local(other)]
        for first, second in pairs:
            if self.is_local(first) != self.is_local(second) and are_equal(views[first], views[second]):
                raise TensorError(
                    f"tensors {first!r} and {second!r} are the same, but only one is in weights.local, "
                    "so its values would leave the site. List both there, untie them, or keep the copy in ctx.state"
                )


def local_names(layout: Layout, patterns: Sequence[str]) -> set[str]:
    """The tensors that the patterns match, and all that are tied to one. Raises an Error for an unfit pattern."""
    names = list(layout.by_name)
    local: set[str] = set()
    for pattern in patterns:
        matched = set(filter(matcher([pattern]), names))
        if not matched:
            hint = suggest(pattern, names) or f" Its first is {names[0]!r}."
            raise Error(f"weights.local has the pattern {pattern!r}, which matches no tensor of the model.{hint}")
        if len(matched) == len(names):
            raise Error(f"weights.local has the pattern {pattern!r}, which matches every tensor, so none is shared")
        local |= matched
    for tie in layout.ties:
        inside = [name for name in tie if name in local]
        outside = [name for name in tie if name not in local]
        if inside and outside and any(layout.by_name[name].loose_tie for name in tie):
            raise Error(
                f"tensors {inside[0]!r} and {outside[0]!r} are one array in the first model, but only the first is in "
                "weights.local. List both there, or give each an array of its own"
            )
        if inside:
            local.update(tie)
    if len(local) == len(names):
        raise Error(f"weights.local has {listing([*map(repr, patterns)])}, which leave no tensor to be shared")
    return local
