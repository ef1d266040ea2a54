"""What the sites of one app run: a trainer for each task that a workflow sends, and the initial model."""

import shlex
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

from ...config.tree import Node
from ...errors import suggest
from ...job.imports import check_imports
from .components import UNKNOWN, Component, Config
from .executor import Program, Trainer
from .initial_model import read_persistor, reloads_what_it_saved
from .learners.reading import read_learner
from .syntax.substitutions import MEANINGLESS

# For each of our tasks, the executor's argument that names it, and the function by which a script asks for it.
_TASK_TESTS = {
    "train": ("train_task_name", "is_train"),
    "evaluate": ("evaluate_task_name", "is_evaluate"),
    "submit_model": ("submit_model_task_name", "is_submit_model"),
}
_LEARNERS_TASKS = {"train": "train_task", "evaluate": "validate_task", "submit_model": "submit_model_task"}
# The executor's argument behind each key of `get_config()["TASK_EXCHANGE"]`.
_TASK_EXCHANGE = {
    "exchange_format": "params_exchange_format",
    "transfer_type": "params_transfer_type",
    "train_with_eval": "train_with_evaluation",
    "train_task_name": "train_task_name",
    "eval_task_name": "evaluate_task_name",
    "submit_model_task_name": "submit_model_task_name",
}
_ARGUMENTS_OF_MODE = {
    "in_process": ("task_script_path", "task_script_args"),
    "external_process": ("command", "launch_once", "shutdown_timeout"),
}


class App:
    """One app of the job, whose `program` grows as the workflows ask for tasks and a model. `sites` run the app."""

    def __init__(self, config: Config, folder: Path, sites: Collection[str]) -> None:
        self.config = config
        self.folder = folder
        self.sites = sites
        self.fault = config.fault
        self.doubt = config.doubt
        self.program = Program(config.app)
        self.executors: dict[str, Component] = {}
        """The executor of each of our tasks."""
        self.persistor: Component | None = None
        self._trainers: dict[Component, Trainer | None] = {}
        self._trained = False
        self._excluded: str | None = None

    def offer(self, task: str, name: str, place: Node) -> None:
        """Give our `task`, which NVFlare calls `name`, to the executor that takes it.

        A script gets only those tasks that NVFlare would send it, since many scripts take any task for `train`.
        """
        executor = self.config.route(name)
        if task == "submit_model" and name not in self.config.routes and not self.says("submit_model"):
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
                self.executors[task] = executor
                self._check_task_name(executor, task, name)

    def _check_task_name(self, executor: Component, task: str, name: str) -> None:
        """Object if workflow and executor name a task differently. NVFlare's `is_train()` compares the two names."""
        if executor.name == "ModelLearnerExecutor":
            argument = _LEARNERS_TASKS[task]
            if (own := executor.values[argument]) != name:
                problem = (
                    f"{argument} is {own!r} and the workflow sends {name!r}, which NVFlare's learner would refuse."
                )
                self.doubt(executor.at(argument), f"{problem} Give both the same name.")
            return
        argument, question = _TASK_TESTS[task]
        if (own := executor.values.get(argument, name)) != name and self.says(question):
            problem = (
                f"{argument} is {own!r} and the workflow sends {name!r}, so in NVFlare {question}() is never true."
            )
            self.doubt(executor.at(argument), f"{problem} Give both the same name.")

    def says(self, word: str) -> bool:
        """Whether the word stands anywhere in the app's Python code."""
        sources = (self.folder / self.config.app / "custom").rglob("*.py")
        return any(word.encode() in path.read_bytes() for path in sources if path.is_file())

    def check_code(self) -> None:
        scripts = [
            executor
            for executor, trainer in self._trainers.items()
            if trainer and trainer.kind in ("script", "learner")
        ]
        for executor in scripts[1:]:
            self.fault(executor.node, "a site runs one script in its own process. Merge them, or launch this one.")
        for executor, trainer in self._trainers.items():
            if trainer and trainer.tasks:
                self._check_trainer(trainer, executor.node)

    def tell_trainers(self, server: Config) -> None:
        """Give the trainers what their code can ask NVFlare for: their settings, the key metric, and `fedprox_mu`."""
        components = [*self.config.components.values(), *server.components.values()]
        key_metrics = [component.values["key_metric"] for component in components if component.kind.role == "selector"]
        for executor, trainer in self._trainers.items():
            if trainer is not None:
                exchange = {key: executor.values.get(argument) for key, argument in _TASK_EXCHANGE.items()}
                trainer.details.update(TASK_EXCHANGE=exchange, key_metric=next(iter(key_metrics), "val_accuracy"))
        for workflow in server.workflows:
            if not (mu := workflow.values.get("fedprox_mu")):
                continue
            for trainer in self.program.trainers:
                trainer.train_meta["fedprox_mu"] = float(mu)

    def _check_trainer(self, trainer: Trainer, place: Node) -> None:
        if trainer.kind == "learner":
            return  # its class has been checked
        if trainer.kind == "script" and "{" in trainer.words[0]:
            return  # only a site knows which script it is
        made = trainer.make(self.config.app, lambda word: word.replace("{JOB_CUSTOM_DIR}", "custom"))
        for _, fault in made.check(self.folder, {}):
            self.doubt(place, fault)
        if started := made._starts(self.folder):
            check_imports(self.config.findings, place, self.folder, *started)

    def exclude(self, aggregator: Component) -> None:
        """Take over one training workflow's `exclude_vars`. All must agree, since a site has one list for the job."""
        pattern = aggregator.values.get("exclude_vars") or ""
        if self._excluded is None:
            self._excluded = pattern
            self.program.not_averaged += filter(None, [pattern])
        elif pattern != self._excluded:
            self.fault(
                aggregator.node, "all training workflows of a job must have the same exclude_vars. Split the job."
            )

    def keep_model(self, config: Config, owner: Component) -> None:
        """Take the initial model from the first workflow's persistor, and check that later ones go on from it."""
        trains = owner.kind.use != "cross_site_eval"
        own_model = "model" in owner.given  # FedAvg's, which then needs no persistor
        if not own_model and not owner.values["persistor_id"]:
            config.doubt(owner.node, f"{owner.name} needs a persistor_id, or NVFlare sends the sites no model.")
            if config.findings.strict:
                return
            # Only a job that release 0.1.0 started gets here, and that release took this default.
            owner.values["persistor_id"] = "persistor"
        named = owner.values["persistor_id"]
        component = None if own_model and named not in config.components else config.referred(owner, "persistor")
        if component is None and not own_model:
            return
        if self.program.persistor is None:
            self.program.persistor = read_persistor(self.folder, config, component, owner)
            self.persistor = component
            self.program.not_shared += filter(None, [component.values.get("exclude_vars") if component else ""])
        elif component is not self.persistor and (trains or self.persistor in config.components.values()):
            place = (component or owner).node
            config.doubt(place, "a workflow goes on from the one before, so all must share one persistor.")
        elif trains and self._trained and (own_model or not component or not reloads_what_it_saved(component)):
            problem = "NVFlare starts this workflow from the initial model again, and drops what the one before learnt."
            config.doubt(owner.node, f"{problem} Make a job of each, or list both in a job.yaml, where it goes on.")
        self._trained |= trains

    def _trainer(self, executor: Component) -> Trainer | None:
        values = executor.values
        if executor.name == "NPTrainer":
            return Trainer("toy", options=values)
        if executor.name == "NPValidator":
            return Trainer("toy validator", options=values)
        tensors_kept = self.persistor is not None and not self.persistor.values.get("allow_numpy_conversion", True)
        if executor.name == "ModelLearnerExecutor":
            return read_learner(executor, self.config, self.folder, "torch" if tensors_kept else "numpy")
        format = values["params_exchange_format"]
        torch = format == "pytorch" or (format == "raw" and tensors_kept)
        options: dict[str, Any] = {"tensors": "torch" if torch else "numpy"}
        differences = values["params_transfer_type"] == "DIFF"
        by_layer = format == "keras_layer_weights"
        self._check_mode(executor)
        if "launcher_id" in values or values.get("execution_mode") == "external_process":
            owner = self.config.referred(executor, "launcher") if "launcher_id" in values else executor
            key = "script" if "launcher_id" in values else "command"
            if owner and not owner.values[key]:
                self.fault(owner.node, f"{owner.name} needs the argument {key!r}.")
            if owner is None or not (words := self._words(owner, key)):
                return None
            options["launch_once"] = owner.values["launch_once"]
            if seconds := owner.values["shutdown_timeout"]:  # NVFlare's default of 0 would cut off a script's last work
                options["shutdown_timeout"] = seconds
            return Trainer("command", words, options, sends_differences=differences, by_layer=by_layer)
        if not (script := values["task_script_path"].removeprefix("{JOB_CUSTOM_DIR}/")):
            self.fault(executor.node, f"{executor.name} needs the argument 'task_script_path'.")
        elif "{" in script or (script := self._find(script, executor.at("task_script_path"))):
            words = [script, *self._words(executor, "task_script_args")]
            return Trainer("script", words, options, sends_differences=differences, by_layer=by_layer)
        return None

    def _check_mode(self, executor: Component) -> None:
        for mode, arguments in _ARGUMENTS_OF_MODE.items():
            for key in arguments if executor.values.get("execution_mode", mode) != mode else ():
                if executor.values[key] != executor.kind.reads[key][1]:
                    self.doubt(executor.at(key), f"{key} goes only with the execution_mode {mode}. Remove it.")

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

    def _find(self, name: str, place: Node) -> str:
        """A file's path within custom/. NVFlare looks for a script in its sub-folders too."""
        custom = self.folder / self.config.app / "custom"
        wanted = f"/{PurePosixPath(name)}"
        files = sorted(path.relative_to(custom).as_posix() for path in custom.rglob("*") if path.is_file())
        found = [file for file in files if f"/{file}".endswith(wanted)]
        if not found:
            self.fault(place, f"{self.config.app}/custom has no file {name!r}.{suggest(name, files)}")
        return min(found, key=len, default="")
