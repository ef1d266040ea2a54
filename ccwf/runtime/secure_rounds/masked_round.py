"""A shared round in integers whose sums are masked, and whose result every site compares with every other."""

from collections.abc import Sequence

from ...errors import Error
from ...tensors.fixed_point.figures import Figures, no_figures
from ...tensors.fixed_point.totals import RoundTotals
from ...tensors.frozen.content_digest import content_digest
from ...tensors.frozen.split_model import SplitModel
from ...tensors.packed import Packed
from ...workflow.controller_base import AggregationRequest
from ..aggregation import Aggregated
from ..shards.integer_round import IntegerRound
from ..shards.shared_round import RoundServices
from ..sums.slots import hash_of
from .agreement import Agreement
from .masked_summing import MaskedSumming


class MaskedRound(IntegerRound):
    """One site's part in a secure round. It has the bytes of an `IntegerRound` without masks."""

    def __init__(
        self,
        request: AggregationRequest,
        owners: Sequence[str],
        sites: Sequence[str],
        services: RoundServices,
        summing: MaskedSumming,
        agreement: Agreement,
    ) -> None:
        super().__init__(request, owners, sites, services, summing)
        self._masked_summing = summing
        self._agreement = agreement

    async def _run_at_leader_alone(self) -> Aggregated:
        """Sites in one process mask nothing. They store and count their updates, and so fail where real sites would."""
        base = await self._load(self._start)
        own = self._request.updates.get(self._site)
        measured = None if own is None else (await self._measure(self._site, own, base))[0]
        await self._masked_summing.begin(measured.figures if measured else no_figures(base.layout))
        return (await super()._run_at_leader_alone())._replace(contributors={})

    async def _check_totals(self, totals: RoundTotals, own: Figures) -> None:
        try:
            await super()._check_totals(totals, own)
        except Error:
            await self._masked_summing.refuse_for_good()
            raise

    async def _compare_results(self) -> tuple[Packed, Packed | None]:
        cause = (
            "Either the strategy computes differently on different machines, or a site has sent different parts of "
            "the model to different sites"
        )
        await self._agreement.compare(self._digests, "the round's model or the strategy's state", cause)
        return self._agreed_result({})

    @staticmethod
    def _digest_of(model: Packed) -> bytes:
        """A digest that says as much as `model_digest`, from the one reading that the next round's pads need too."""
        return hash_of(content_digest(model), model.layout.tensors, isinstance(model, SplitModel) and model.digest)
