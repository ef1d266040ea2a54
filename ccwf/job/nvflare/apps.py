"""What the sites of one app run: a trainer for each task that a workflow sends, and the initial model."""

import shlex
from pathlib import Path, PurePosixPath
from typing import Any

from ...errors import Error, suggest
from ...workflow.sources import defined_names
from ..tree import Node
from ..values import INVALID, read
from .components import UNKNOWN, Component, Config, class_of, entries
from .executor import Program, Trainer
from .persistors import Persistor
from .substitutions import MEANINGLESS

_LAST_FILE = ("global_model_file_name", "last_global_model_file_name", "model_name")


class App:
    def __init__(self, config: Config, folder: Path) -> None:
        self.config, self.folder, self.fault = config, folder, config.fault
        self.program = Program(config.app)
        self._trainers: dict[Component, Trainer | None] = {}
        self._tensors_kept = False
        self._persistor_from: Component | None = None
        self._excluded: str | None = None

    def offer(self, task: str, name: str, place: Node) -> None:
        """A script gets only those tasks that NVFlare would send it: many take any task for `train`."""
        executor = self.config.route(name)
        if task == "submit_model" and name not in self.config.routes and not self._mentions("submit_model"):
            return  # it matches a pattern such as "*", but NVFlare's persistor would answer it
        if executor is None or executor.kind.role == "controller":
            if task != "submit_model":  # the engine then keeps the model that the site last trained
                self.fault(place, f"no executor of the app {self.config.app!r} takes the task {name!r}.")
        elif executor.kind is not UNKNOWN and (task, executor.name) != ("submit_model", "NPTrainer"):
            if executor not in self._trainers:
                self._trainers[executor] = self._trainer(executor)
                self.program.trainers += filter(None, [self._trainers[executor]])
            if any(trainer.tasks.get(task, name) != name for trainer in self.program.trainers):
                self.fault(place, f"all workflows must use one name for the task {task!r}, and {name!r} is a second.")
            elif trainer := self._trainers[executor]:
                trainer.tasks[task] = name

    def _mentions(self, word: str) -> bool:
        sources = (self.folder / self.config.app / "custom").rglob("*.py")
        return any(word.encode() in path.read_bytes() for path in sources if path.is_file())

    def check_code(self) -> None:
        scripts = [executor for executor, trainer in self._trainers.items() if trainer and trainer.kind == "script"]
        for executor in scripts[1:]:
            self.fault(executor.node, "a site runs one script in its own process. Merge them, or launch this one.")
        for executor, trainer in self._trainers.items():
            if trainer and trainer.tasks and not (trainer.kind == "script" and "{" in trainer.words[0]):
                for _, fault in trainer.make(self.config.app).check(self.folder, {}):
                    self.fault(executor.node, fault)

    def exclude(self, aggregator: Component) -> None:
        """Called for each training workflow. A site drops these tensors from its updates in all of them alike."""
        pattern = aggregator.values.get("exclude_vars") or ""
        if self._excluded is None:
            self._excluded = pattern
            self.program.not_averaged += filter(None, [pattern])
        elif pattern != self._excluded:
            self.fault(
                aggregator.node, "all training workflows of a job must have the same exclude_vars. Split the job."
            )

    def keep_model(self, config: Config, owner: Component) -> None:
        """The first workflow's persistor gives the initial model; each later one goes on from the one before."""
        own_model = owner.given.get("model")  # FedAvg's
        if own_model and owner.values["persistor_id"] not in config.components:
            names = "FL_global_model.pt", "best_FL_global_model.pt"
            self.program.persistor = Persistor(config.app, True, *names, self._model(config, own_model))
        elif (component := config.referred(owner, "persistor")) and not self.program.persistor:
            self.program.persistor, self._persistor_from = self._persistor(config, component), component
            self.program.not_shared += filter(None, [component.values.get("exclude_vars")])
            self._tensors_kept = not component.values.get("allow_numpy_conversion", True)
        elif component and self._persistor_from not in (None, component) and owner.kind.use != "cross_site_eval":
            config.fault(component.node, "a workflow goes on from the one before, so all must share one persistor.")

    def _persistor(self, config: Config, component: Component) -> Persistor:
        values, torch = component.values, component.name.startswith("PT")
        last = next(values[key] for key in _LAST_FILE if key in values)
        best = values.get("best_global_model_file_name", f"best_{last}")
        model, checkpoint = values.get("model"), values["source_ckpt_file_full_name"]
        if torch and "model" in component.given:
            model = self._model(config, component.given["model"])
        elif torch and not checkpoint:
            self.fault(component.node, f"{component.name} needs a model or a source_ckpt_file_full_name.")
        if checkpoint and not checkpoint.startswith("/") and "{" not in checkpoint:
            place = component.at("source_ckpt_file_full_name")
            if self._find(config, checkpoint, place, deep=False):
                advice = "To keep it from the server, give an absolute path at the starting site."
                config.findings.note(place, f"the server can see the model file {checkpoint!r}. {advice}")
        return Persistor(config.app, torch, Path(last).name, Path(best).name, model, checkpoint)

    def _model(self, config: Config, node: Node) -> Any:
        found = config.nodes.get(node.value) if isinstance(node.value, str) else node
        module, _, name = class_of(found).rpartition(".") if found else ("", "", "")
        if not found or not module or module.partition(".")[0] == "nvflare":
            self.fault(node, 'model must be a class of the job, as in {"path": "net.Net"}, or the id of one.')
            return None
        for key in entries(found).keys() - {"id", "path", "class_path", "name", "args", "config_type"}:
            self.fault(entries(found)[key], f"a model has no key {key!r}. Its arguments go under 'args'.")
        custom, top = self.folder / config.app / "custom", module.partition(".")[0]
        try:
            if (names := defined_names(custom, module)) is not None and name not in names:
                raise Error(f"the module {module!r} does not define {name!r}.{suggest(name, names)}")
        except Error as error:
            # Only the starting site needs a library's model, so its absence here is no fault.
            own = any(path.stem == top for path in custom.glob("*"))
            (self.fault if own else config.findings.note)(found, f"{config.app}/custom: {error}")
        arguments = entries(found).get("args", Node({}, ""))
        values = read(arguments, dict[str, Any] | None, "args", config.findings)
        return {"path": f"{module}.{name}", "args": {} if values is INVALID else values or {}}

    def _trainer(self, executor: Component) -> Trainer | None:
        values = executor.values
        if executor.name == "NPTrainer":
            return Trainer("toy", options=values)
        format = values["params_exchange_format"]
        options = {"tensors": "torch" if format == "pytorch" or (format == "raw" and self._tensors_kept) else "numpy"}
        if "launcher_id" in values or values.get("execution_mode") == "external_process":
            owner = self.config.referred(executor, "launcher") if "launcher_id" in values else executor
            key = "script" if "launcher_id" in values else "command"
            if owner and not owner.values[key]:
                self.fault(owner.node, f"{owner.name} needs the argument {key!r}.")
            words = self._words(owner, key) if owner else []
            return Trainer("command", words, options) if words else None
        if not (script := values["task_script_path"]):
            self.fault(executor.node, f"{executor.name} needs the argument 'task_script_path'.")
        elif "{" in script or (script := self._find(self.config, script, executor.at("task_script_path"), deep=True)):
            return Trainer("script", [script, *self._words(executor, "task_script_args")], options)
        return None

    def _words(self, owner: Component, key: str) -> list[str]:
        words: list[str] | str = owner.values[key]
        for name in (name for name in MEANINGLESS if f"{{{name}}}" in str(words)):
            self.fault(owner.at(key), f"{{{name}}} has no meaning on ccwf. Remove it from {key}.")
        if not isinstance(words, str):
            return words
        try:
            return words.split() if key == "task_script_args" else shlex.split(words)  # as NVFlare splits each
        except ValueError as error:
            self.fault(owner.at(key), f"{key} cannot be split into words: {error}.")
            return []

    def _find(self, config: Config, name: str, place: Node, *, deep: bool) -> str:
        """A file's path within custom/. NVFlare looks for a script in its sub-folders too."""
        custom, wanted = self.folder / config.app / "custom", f"/{PurePosixPath(name)}"
        files = sorted(path.relative_to(custom).as_posix() for path in custom.rglob("*") if path.is_file())
        found = [file for file in files if f"/{file}" == wanted or (deep and file.endswith(wanted))]
        if not found:
            self.fault(place, f"{config.app}/custom has no file {name!r}.{suggest(name, files)}")
        return min(found, key=len, default="")
