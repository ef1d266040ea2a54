"""Writing a workflow's results into a site's `models/` and `outputs/` folders, in the workflow's closing view."""

from functools import partial
from pathlib import Path

from ..protocol.messages import CheckpointRef
from ..protocol.results import ALONE, is_output, output_name, replaced_names
from ..storage.checkpoint_file import CheckpointContents
from ..storage.model_copies import holds, set_aside_earlier_model
from ..storage.model_writing import output_receipt, receipt_for, write_whole_model
from ..storage.receipts import keep_changed_model, model_path, receipt_path, result_path, shared_path, write_receipt
from ..storage.stored_outputs import install_output, set_output_aside, write_output
from ..storage.sum_journal import check_result
from ..tensors.buffers import drop_spares
from ..tensors.local_tensors import local_tensors_in
from ..tensors.model_files import write_model
from ..tensors.origin import Origin
from ..tensors.packed import Packed
from .role import ViewParts
from .shared_process import SharedProcess, WriteResult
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

    async def write_all(self) -> dict[str, str]:
        """Bring the files in line with the view. Returns the keyed digest of each that was written, by its name."""
        view = self._parts.view
        site = self._tasks.site
        is_result_site = site in self._parts.plan.keepers and site in view.members
        drop_spares()  # no round follows, and a checkpoint's file is about to be mapped
        if not self._shared:
            await self._tasks.free_memory()
        digests = {}
        # After a reopening, this workflow may have left an output that it has not committed again.
        for name in dict.fromkeys([*replaced_names(view.results), output_name(view.workflow)]):
            commit = view.results.get(name)
            if receipt_path(self._directory, name).exists():
                await self._tasks.offload(keep_changed_model, self._directory, name)
            if is_result_site and commit and (digest := await self._write(name, commit)):
                digests[name] = digest
            elif not await self._already_holds(name, commit):
                await self._clear_outdated(name)
        if self._tasks.job.alone_index(view.workflow) is not None and site in view.members:
            await self._write_alone_model()
        return digests

    async def _write_alone_model(self) -> None:
        """Write the model that the site has trained alone. It gets no receipt, so no download can ask for it."""
        tasks = self._tasks
        if kept := await tasks.chosen_alone(self._parts.view.line):
            local = local_tensors_in(kept.ctx_state)
            model = local.joined_with(kept.model) if local else kept.model
            origin = tasks.job.origin(kept.round)._replace(site=tasks.site)
            with self._parts.tracker.doing("transfer", "writing its model"):
                await tasks.offload(write_model, model, model_path(self._directory, ALONE), origin)

    async def _write(self, name: str, commit: CheckpointRef) -> str | None:
        """Write the result and its receipt. Returns the file's keyed digest, or None if it has no model."""
        if is_output(name):
            return await self._write_output(name, commit)
        parts = self._parts
        checkpoint, contents = await parts.checkpoints.fetch_own(commit)
        if checkpoint.model is None:
            return None
        packed = await parts.messenger.load(checkpoint.model)
        if parts.plan.secure:
            await self._tasks.offload(check_result, self._directory, commit, packed)
        if contents.local is not None:
            return await self._write_with_local_tensors(name, commit, packed, contents)
        with parts.tracker.doing("transfer", f"writing the {name} model"):
            path = model_path(self._directory, name)
            sha256 = await self._tasks.offload(self._write_model, packed, path, self._tasks.job.origin(commit.round))
            receipt = receipt_for(sha256, contents, commit)
            if self._only_links:
                receipt_path(self._directory, name).unlink(missing_ok=True)  # it would be that of an earlier file
            else:
                await self._tasks.offload(write_receipt, self._directory, name, receipt)
        await self._tasks.export(name, packed)
        return receipt.digest

    async def _write_output(self, name: str, commit: CheckpointRef) -> str:
        parts = self._parts
        offload = self._tasks.offload
        packed, contents = await parts.checkpoints.fetch_output(commit, parts.view.workflow)
        path = result_path(self._directory, name)
        with parts.tracker.doing("transfer", "writing the output"):
            if self._only_links:
                receipt_path(self._directory, name).unlink(missing_ok=True)
                sha256 = await offload(self._write_file, packed, path, write_output)
            else:
                sha256 = await offload(self._write_and_show, packed, name)
                await offload(write_receipt, self._directory, name, output_receipt(sha256, contents, commit))
        return output_receipt(sha256, contents, commit).digest

    def _write_and_show(self, output: Packed, name: str) -> str:
        new = result_path(self._directory, name).with_suffix(".new")
        sha256 = write_output(output, new)
        install_output(new, self._directory, name)
        return sha256

    @property
    def _only_links(self) -> bool:
        """Whether this site shares a process with the first result site, which has the receipt for all."""
        first = next(site for site in self._parts.plan.result_sites if site in self._parts.view.members)
        return self._shared is not None and self._tasks.site != first

    def _write_model(self, model: Packed, path: Path, origin: Origin) -> str:
        return self._write_file(model, path, partial(write_model, origin=origin))

    def _write_file(self, packed: Packed, path: Path, write: WriteResult) -> str:
        return self._shared.write_once(packed, path, write) if self._shared else write(packed, path)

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
        if is_output(name):
            if result_path(self._directory, name).exists():
                await self._tasks.offload(set_output_aside, self._directory, name)
                receipt_path(self._directory, name).unlink(missing_ok=True)
            return
        path = model_path(self._directory, name)
        set_aside_earlier_model(self._directory, name, self._parts.view.workflow)
        path.unlink(missing_ok=True)
        shared_path(self._directory, name).unlink(missing_ok=True)
        receipt_path(self._directory, name).unlink(missing_ok=True)
        if path.parent.exists():
            await self._tasks.export(name, None)
