"""Writing a workflow's results into a site's `models/` folder, in the workflow's closing view."""

from ..protocol.messages import CheckpointRef
from ..protocol.results import replaced_names
from ..storage.checkpoint_file import CheckpointContents
from ..storage.model_copies import holds, set_aside_earlier_model
from ..storage.model_writing import receipt_for, write_whole_model
from ..storage.receipts import keep_changed_model, model_path, receipt_path, shared_path, write_receipt
from ..storage.sum_journal import check_result
from ..tensors.buffers import drop_spares
from ..tensors.model_files import write_model
from ..tensors.packed import Packed
from .role import ViewParts
from .shared_process import SharedProcess
from .task_runner import TaskRunner


class ResultWriter:
    """One site's work on its result files in a closing view.

    A result site writes each result that the view names. Any other site clears away what an earlier workflow left
    under that name, so that no outdated model is taken for the job's.
    """

    def __init__(self, parts: ViewParts, tasks: TaskRunner, shared: SharedProcess | None) -> None:
        self._parts = parts
        self._tasks = tasks
        self._shared = shared
        self._directory = tasks.directory
        self._write_model = shared.write_model if shared else write_model

    async def write_all(self) -> dict[str, str]:
        """Bring the files in line with the view. Returns the keyed digest of each that was written, by its name."""
        view = self._parts.view
        site = self._tasks.site
        is_result_site = site in self._parts.plan.keepers and site in view.members
        drop_spares()  # no round follows, and a checkpoint's file is about to be mapped
        if not self._shared:
            await self._tasks.free_memory()
        digests = {}
        for name in replaced_names(view.results):
            commit = view.results.get(name)
            if receipt_path(self._directory, name).exists():
                await self._tasks.offload(keep_changed_model, self._directory, name)
            if is_result_site and commit and (digest := await self._write(name, commit)):
                digests[name] = digest
            elif not await self._already_holds(name, commit):
                await self._clear_outdated(name)
        return digests

    async def _write(self, name: str, commit: CheckpointRef) -> str | None:
        """Write the commit's model and its receipt. Returns the file's keyed digest, or None if it has no model."""
        parts = self._parts
        checkpoint, contents = await parts.checkpoints.fetch_own(commit)
        if checkpoint.model is None:
            return None
        packed = await parts.messenger.load(checkpoint.model)
        if parts.plan.secure:
            await self._tasks.offload(check_result, self._directory, commit, packed)
        if contents.local is not None:
            return await self._write_with_local_tensors(name, commit, packed, contents)
        first_result_site = next(site for site in parts.plan.result_sites if site in parts.view.members)
        with parts.tracker.doing("transfer", f"writing the {name} model"):
            path = model_path(self._directory, name)
            sha256 = await self._tasks.offload(self._write_model, packed, path, self._tasks.job.origin(commit.round))
            receipt = receipt_for(sha256, contents, commit)
            if self._shared and self._tasks.site != first_result_site:  # they share one file, and so one receipt
                receipt_path(self._directory, name).unlink(missing_ok=True)  # it would be that of an earlier file
            else:
                await self._tasks.offload(write_receipt, self._directory, name, receipt)
        await self._tasks.export(name, packed)
        return receipt.digest

    async def _write_with_local_tensors(
        self, name: str, commit: CheckpointRef, packed: Packed, contents: CheckpointContents
    ) -> str:
        """Write the shared tensors, which the digest covers and a download gives, and then the site's whole model."""
        tasks = self._tasks
        origin = tasks.job.origin(commit.round)
        local = await self._parts.session.local_tensors_at(commit)
        with self._parts.tracker.doing("transfer", f"writing the {name} model"):
            path = shared_path(self._directory, name)
            sha256 = await tasks.offload(self._write_model, packed, path, origin._replace(lacks=tasks.job.local))
            receipt = receipt_for(sha256, contents, commit)
            path = model_path(self._directory, name)
            own = await tasks.offload(write_whole_model, packed, local, path, origin._replace(site=tasks.site), receipt)
            await tasks.offload(write_receipt, self._directory, name, own)
        if tasks.exports:
            await tasks.export(name, local.joined_with(packed))
        return receipt.digest

    async def _already_holds(self, name: str, commit: CheckpointRef | None) -> bool:
        """Whether the file is that commit's, as when this site wrote it and is left out of a second closing view."""
        if commit is None or not receipt_path(self._directory, name).exists():
            return False
        return bool(await self._tasks.offload(holds, self._directory, name, commit))

    async def _clear_outdated(self, name: str) -> None:
        """Free the name. An earlier workflow's model is renamed, not deleted: only the server says it is outdated."""
        path = model_path(self._directory, name)
        set_aside_earlier_model(self._directory, name, self._parts.view.workflow)
        path.unlink(missing_ok=True)
        shared_path(self._directory, name).unlink(missing_ok=True)
        receipt_path(self._directory, name).unlink(missing_ok=True)
        if path.parent.exists():
            await self._tasks.export(name, None)
