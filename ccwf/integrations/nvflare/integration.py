"""What the rest of ccwf sees of this package. Every `ccwf check` imports this module, so it imports the others late."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...job.integration import Integration, ProvidedPackage
from .file_names import CONFIG_PREFIX, META_FILES, SUFFIXES

if TYPE_CHECKING:
    from ...config.tree import Findings
    from ...job.spec import JobSpec
    from ...protocol.plan import Workflow

_CONFIGS_OF_APP = f"config/{CONFIG_PREFIX}*"
# NVFlare's names for the models `last` and `best` in a table of cross-site scores, by the job's layout.
_MODEL_NAMES = {
    "nvflare/pytorch": {"last": "GLOBAL_FL_global_model.pt", "best": "GLOBAL_best_FL_global_model.pt"},
    "nvflare/numpy": {"last": "GLOBAL_last_global_model", "best": "GLOBAL_best_global_model"},
    "nvflare/pytorch/located": {"last": "SRV_FL_global_model.pt", "best": "SRV_best_FL_global_model.pt"},
    "nvflare/numpy/located": {"last": "SRV_server", "best": "SRV_best_server"},
    "nvflare/pytorch/listed": {"last": "FL_global_model.pt", "best": "best_FL_global_model.pt"},
    "nvflare/numpy/listed": {"last": "last_global_model.npy", "best": "best_global_model.npy"},
}
# Release 0.1.0 did not translate the settings of NVFlare's that give these arguments. Its jobs ran with these values.
_FIRST_RELEASE_ARGUMENTS = {
    "site_order": "job",
    "evaluate_rounds": True,
    "weigh_scores_by_examples": True,
    "score_weights": None,
}


def _aliased_modules() -> Mapping[str, object]:
    from .provided.aliases import aliased_modules

    return aliased_modules()


class NVFlare(Integration):
    """The integration for NVFlare: a job folder with a meta file and apps, and scripts that import `nvflare.client`."""

    name = "nvflare"
    job_files = META_FILES
    job_file_title = "NVFlare's meta.json"
    provided_package = ProvidedPackage(
        name="nvflare",
        client="nvflare.client",
        modules=_aliased_modules,
        usual_names={
            "nvflare.app_common.abstract.fl_model": ("FLModel", "ParamsType", "ParamsType.FULL", "ParamsType.DIFF")
        },
    )

    def is_job(self, folder: Path) -> bool:
        """Other tools write meta files too, so a meta file counts only beside an app."""
        return _holds_apps(folder)

    def advice(self, folder: Path) -> str:
        if _holds_apps(folder):
            return "An NVFlare job needs a meta.json beside its apps."
        if _is_app(folder):
            meta = f'{{"deploy_map": {{"{folder.resolve().name}": ["@ALL"]}}}}'
            return f"It is an NVFlare app. Put a meta.json with {meta} beside it, and give the folder that holds both."
        return ""

    def load(
        self, job_file: Path, overrides: Mapping[str, str], sites: int | Sequence[str] | None, findings: Findings
    ) -> JobSpec:
        from .layout import load_nvflare

        return load_nvflare(job_file, overrides, sites, findings)

    def configuration_files(self, folder: Path) -> Iterable[Path]:
        patterns = ["environment.json", *(f"{CONFIG_PREFIX}*{suffix}" for suffix in SUFFIXES)]
        return [path for pattern in patterns for path in folder.glob(f"*/config/{pattern}")]

    def could_configure(self, path: Path) -> bool:
        return path.name.lower().startswith(CONFIG_PREFIX) or _is_app(path)

    def base_directories(self, folder: Path) -> Iterable[Path]:
        apps = {path.parent.parent for path in self.configuration_files(folder)}
        return [app / below for app in apps for below in ("", "custom", "config")]

    def as_in_first_release(self, workflow: Workflow) -> Workflow:
        """A resumed job keeps the order of sites and the scoring that its first rounds had."""
        controller = copy.copy(workflow.controller)
        for argument, value in _FIRST_RELEASE_ARGUMENTS.items():
            if hasattr(controller, argument):
                setattr(controller, argument, value)
        return workflow._replace(controller=controller)

    def result_files(self, document: Mapping[str, Any]) -> Mapping[str, dict[str, Any]]:
        """The job's last table of cross-site scores, where and as NVFlare writes it."""
        names = _MODEL_NAMES.get(document["provenance"]["layout"])
        tables = [_table_of(workflow) for workflow in document["workflows"] if "evaluations" in workflow]
        if not names or not tables:
            return {}
        scores = {
            site: {names.get(model, model): score["metrics"] for model, score in row.items()}
            for site, row in tables[-1].items()
        }
        return {"cross_site_val/cross_val_results.json": scores}

    def prepare_scripts(self, shim_directory: Path) -> None:
        from .provided import aliases

        aliases.write_shim(shim_directory)
        aliases.install()


def _table_of(workflow: Mapping[str, Any]) -> Mapping[str, Any]:
    """An evaluation's scores by site and model. A secure job has one row, of totals."""
    if "examples" in workflow:
        return {"all sites": {model: {"metrics": metrics} for model, metrics in workflow["pooled"].items()}}
    table: Mapping[str, Any] = workflow["evaluations"]
    return table


def _holds_apps(folder: Path) -> bool:
    return any(folder.glob(f"*/{_CONFIGS_OF_APP}"))


def _is_app(path: Path) -> bool:
    return path.is_dir() and any(path.glob(_CONFIGS_OF_APP))


INTEGRATION = NVFlare()
