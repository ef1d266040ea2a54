"""Turning a job's tree into a spec. Every rule that can be checked without running the job is here."""

import glob
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

from msgspec import Meta

from ..config.arguments import REQUIRED, Configurable, declared
from ..config.names import label_fault, site_faults
from ..config.tree import Findings, Node
from ..config.typed_values import INVALID, NULLS, read, read_arguments
from ..errors import ConfigError, Error, describe, outline, suggest
from ..file_names import as_text
from ..protocol.changes import WaitLimit
from ..protocol.plan import Workflow
from ..tables.site import leaves_data
from ..workflow.executor import Executor
from ..workflow.server_controller import ServerSideController
from ..workflow.source_scan import MODEL_FILES, defined_names
from . import private, secure, site_arguments
from .overrides import apply_overrides, replacing_more_than_numbers
from .plugins import classes_named_by, entry_point_files, importable, installed_plugins, plugins_among, workflow_class
from .spec import MAX_SITES, MIN_SITES, JobSpec, match_sites

C = TypeVar("C", bound=Configurable)
WEIGHTS_KEYS = ("local", "buffers")
KEYS = (
    "name",
    "sites",
    "seed",
    "requires",
    "model",
    "executor",
    "table",
    "weights",
    "stateless",
    "wait_for_sites",
    "secure",
    "params",
    "workflows",
)
MAX_WORKFLOWS = 100
MAX_REQUIREMENTS = 1000


def validate(
    root: Node,
    folder: Path,
    overrides: Mapping[str, str],
    sites: int | Sequence[str] | None,
    findings: Findings,
    executor: Executor | None = None,
    known_workflows: Mapping[str, type[ServerSideController]] | None = None,
) -> JobSpec:
    """`root` is a tree in the shape of job.yaml, and `folder` is resolved. Raises one ConfigError for all faults.

    An `executor` stands in for the tree's `model` and `executor`, and has been checked against the workflows.
    `known_workflows` are an integration's own, by their `use`. No file of the job is imported for them.
    """
    if not isinstance(root.value, dict):
        raise ConfigError(root.says(f"expected a mapping with keys such as {', '.join(KEYS)}."))
    applied = apply_overrides(root.value, overrides, findings)
    job = _JobReader(root, root.value, folder, findings, known_workflows or {})
    job.check_keys()
    name = job.name()
    seed = job.get("seed", Annotated[int, Meta(ge=0, le=2**32 - 1)], 0)
    params = job.get("params", dict[str, Any] | None, None) or {}
    wanted, known = job.sites(sites)
    model = None
    if executor is None:
        model = job.model()
        executor = job.executor(params)
    job.check_imports(executor, model)
    requires = job.requires()
    table = job.table()
    weights = job.weights(model)
    stateless = job.get("stateless", bool, False)
    wait_for_sites = float(job.get("wait_for_sites", WaitLimit, 0))
    workflows = tuple(job.workflows(known, params))
    if not workflows and not findings.faults:
        job.fault(job.entries["workflows"], "every workflow is skipped, so the job has nothing to run.")
    job.check_all_or_none_private(workflows)
    if any(workflow.controller.privacy_cost() for workflow in workflows):
        for key, problem in private.job_faults(model, weights.get("local", ()), executor):
            job.fault(job.entries.get(key, root), problem, problem)
    if job.secure and executor is not None and known and (fault := secure.filter_fault(executor, known)):
        job.secure_fault(None, fault)
    findings.raise_faults()
    given = {key: deepcopy(findings.values[node]) for key, node in applied.items() if node in findings.values}
    return JobSpec(
        folder=folder,
        name=name,
        sites=max(wanted, secure.MIN_CONTRIBUTORS) if job.secure and isinstance(wanted, int) else wanted,
        seed=seed,
        model=model,
        executor=executor,
        params=params,
        workflows=workflows,
        overrides=given,
        notes=tuple(findings.notes),
        sites_given=not job.omits("sites"),
        requires=requires,
        table=table,
        stateless=stateless,
        wait_for_sites=wait_for_sites,
        secure=job.secure,
        buffers=weights.get("buffers", ()),
        local=weights.get("local", ()),
        replaced_more_than_numbers=replacing_more_than_numbers(findings.replaced, workflows),
    )


class _JobReader:
    """A reader of one job's tree, with a method for each part of job.yaml.

    After a fault a method returns a stand-in, so that the other parts are checked too.
    """

    def __init__(
        self,
        root: Node,
        entries: dict[str, Node],
        folder: Path,
        findings: Findings,
        known_workflows: Mapping[str, type[ServerSideController]],
    ) -> None:
        self.known_workflows = known_workflows
        self.root = root
        self.entries = entries
        self.folder = folder
        self.findings = findings
        self.fault = findings.fault
        self.plugins = installed_plugins(folder)
        self.brings_plugins = any(plugins_among(entry_point_files(folder)))
        self.lacks: dict[str, str] = {}  # each need of a workflow that the job is sure to lack, with words for it
        self.functions: set[str] | None = None  # that a workflow can `call`, if that is known
        self.secured_by = None if "secure" in entries else self.secure_by_default()  # the `use` that makes it secure
        self.secure: bool = self.get("secure", bool, self.secured_by is not None)
        self.fewest = MIN_SITES  # sites that any run of the job has
        self.first_secure: Workflow | None = None  # whose sites all later workflows of a secure job must have
        self.uses: dict[str, Node] = {}  # each workflow's `use`, by the workflow's name

    def get(self, key: str, hint: Any, default: Any) -> Any:
        """The value of a top-level key, or `default` if it is missing or has a fault."""
        value = read(self.entries[key], hint, key, self.findings) if key in self.entries else INVALID
        return default if value is INVALID else value

    def secure_by_default(self) -> Node | None:
        """The first `use` of a built-in workflow, such as a study, that makes its whole job secure."""
        listed = self.entries.get("workflows", self.root).value
        for node in listed[:MAX_WORKFLOWS] if isinstance(listed, list) else ():
            use = node.value.get("use") if isinstance(node.value, dict) else None
            point = self.plugins.workflows.get(use.value) if use and isinstance(use.value, str) else None
            if point and point.module.startswith("ccwf.controllers.") and point.load()._secure_by_default:
                return use
        return None

    def secure_fault(self, node: Node | None, fault: str) -> None:
        """Record what a secure job cannot have, at `node` or else at the line that makes the job secure."""
        if self.secured_by:
            fault += f" A job with {self.secured_by.value} is secure unless it says 'secure: false'."
        self.fault(node or self.secured_by or self.entries["secure"], fault, fault)

    def omits(self, key: str) -> bool:
        return key not in self.entries or self.entries[key].value in NULLS

    def check_keys(self) -> None:
        for key, node in self.entries.items():
            if key in declared(ServerSideController):
                self.fault(node, f"{key} is an argument of a workflow. Indent it under that workflow's 'use:'.")
            elif key not in KEYS:
                hint = suggest(key, KEYS) or f" Its keys are {', '.join(KEYS)}; your own settings go under params."
                self.fault(node, f"a job has no key {key!r}.{hint}")

    def name(self) -> str:
        name: str | None = self.get("name", str, None)
        if name is not None and (fault := label_fault(name)):
            self.fault(self.entries["name"], f"the job's name {fault}")
        return name or as_text(self.folder.name)

    def sites(self, requested: int | Sequence[str] | None) -> tuple[int | tuple[str, ...], tuple[str, ...] | None]:
        """What the job asks for, and the names of this run's sites if they are known."""
        node = self.entries.get("sites", self.root)
        faults_before = len(self.findings.faults)
        wanted = self.get("sites", Annotated[int, Meta(ge=1, le=MAX_SITES)] | list[str], MIN_SITES)
        if isinstance(wanted, list):
            wanted = tuple(wanted)
            if not wanted:
                self.fault(node, "sites must be a number, or a list of names.")
            for position, fault in site_faults(wanted):
                self.fault(node.value[position] if isinstance(node.value, list) else node, fault)
        if len(self.findings.faults) > faults_before:
            return wanted, None
        if requested is None and isinstance(wanted, int):
            self.fewest = wanted
            if not self.omits("sites"):
                self.check_number_of_sites(wanted, f" Set job.sites to {secure.MIN_CONTRIBUTORS} or more.")
            return wanted, None
        with self.blaming(node):
            names = match_sites(wanted, requested)
            self.check_number_of_sites(len(names))
            return wanted, names
        return wanted, None

    def check_number_of_sites(self, count: int, advice: str = "") -> None:
        if self.secure and count < secure.MIN_CONTRIBUTORS:
            fault = f"a secure job needs at least {secure.MIN_CONTRIBUTORS} sites: {secure.WITH_TWO}.{advice}"
            self.secure_fault(self.entries.get("sites"), fault)

    def model(self) -> str | None:
        if self.omits("model"):
            self.lacks["model"] = "a model to start from. Add a line such as 'model: task:initial_model'"
        model: str | None = self.get("model", str | None, None)
        if model is not None:
            with self.blaming(self.entries["model"]):
                if not model.lower().endswith(MODEL_FILES):
                    _check_model_function(model, self.folder)
                elif not model.startswith("{data}"):
                    _check_model_file(model, self.folder)
                    advice = "To keep it from the server, read it at a site: '{data}/...'."
                    self.findings.note(self.entries["model"], f"the server can see the model file {model!r}. {advice}")
                elif self.secure:
                    fact = f"all sites get the starting site's {model!r} unmasked"
                    self.findings.note(self.entries["model"], f"{fact}, so it must not be trained on that site's data.")
        return model

    def weights(self, model: str | None) -> dict[str, tuple[str, ...]]:
        """The lists of patterns under `weights`, by their keys."""
        if self.omits("weights"):
            return {}
        node = self.entries["weights"]
        if not isinstance(node.value, dict):
            self.fault(node, 'weights must be a mapping, as in weights: {buffers: ["*.queue"]}.')
            return {}
        lists = {}
        for key, entry in node.value.items():
            if key not in WEIGHTS_KEYS:
                self.fault(entry, f"weights has no key {key!r}. Its keys are {' and '.join(WEIGHTS_KEYS)}.")
            elif (patterns := read(entry, list[str], f"weights.{key}", self.findings)) is not INVALID:
                lists[key] = tuple(patterns)
        if lists.get("local"):
            self.check_local(node.value["local"], lists["local"], model)
        return lists

    def check_local(self, node: Node, patterns: Sequence[str], model: str | None) -> None:
        """What shows without the model. Each site holds the patterns against its names when it has built it."""
        for pattern in patterns:
            if set(pattern) == {"*"}:
                self.fault(node, f"weights.local has {pattern!r}, which matches every tensor, so none is shared.")
        if "model" in self.lacks:
            self.fault(node, f"weights.local needs {self.lacks['model']}.")
        elif model is not None and model.startswith("{data}"):
            why = "each takes the first values of its local tensors from its own file"
            self.findings.note(node, f"every site needs the model file {model!r}, since {why}.")

    def requires(self) -> tuple[str, ...]:
        if self.omits("requires"):
            return ()
        from ..execution.requirements import requirement_fault  # late, since it takes a tenth of `ccwf check`'s time

        requires = self.get("requires", Annotated[list[str], Meta(max_length=MAX_REQUIREMENTS)], [])
        node = self.entries["requires"]
        for position, text in enumerate(requires):
            if fault := requirement_fault(text):
                self.fault(node.value[position] if isinstance(node.value, list) else node, fault)
        return tuple(requires)

    def table(self) -> str | None:
        if self.omits("table"):
            self.lacks["table"] = 'a table. Add a line such as table: "{data}/patients.csv"'
        table: str | None = self.get("table", str | None, None)
        if table is not None and (not table.startswith("{data}") or leaves_data(table)):
            advice = 'as in table: "{data}/patients.csv"'
            self.fault(self.entries["table"], f"table must be a file under each site's data path, {advice}.")
        return table

    def executor(self, params: Mapping[str, Any]) -> Executor | None:
        if self.omits("executor"):
            remedy = "an executor for its task {!r}. Add the line 'executor: {{module: task}}'"
            self.lacks |= {task: remedy.format(task) for task in ("train", "evaluate")}
            self.lacks["score"] = self.lacks["evaluate"]
            self.functions = set()
            return None
        node = self.entries["executor"]
        known = self.plugins.executors
        entries = node.value if isinstance(node.value, dict) else {}
        kinds = [key for key in entries if key in known]
        if len(kinds) != 1:
            hint = next(filter(None, (suggest(key, known) for key in entries if not kinds)), "")
            keys = ", ".join(sorted(known))
            self.fault(node, f"executor must be a mapping with exactly one of: {keys}.{hint or ' Try {module: task}.'}")
            return None
        with self.blaming(node):
            cls: type[Executor] = known[kinds[0]].load()
            executor = self.configure(cls, node, f"the {kinds[0]} executor", lambda e: e.check(self.folder, params))
            if executor is not None and (tasks := executor.offers(self.folder)) is not None:
                code = f"{kinds[0]} {self.findings.values[entries[kinds[0]]]!r}"
                self.lacks |= {task: f"{task!r}, which the {code} lacks" for task in {"train", "evaluate"} - tasks}
                if "score" not in tasks and "evaluate" in self.lacks:
                    self.lacks["score"] = self.lacks["evaluate"]
                if "model" in tasks:
                    self.lacks.pop("model", None)
            self.functions = None if executor is None else executor._functions(self.folder)
            return executor
        return None

    def check_imports(self, executor: Executor | None, model: str | None) -> None:
        """Check a script's imports, and those of the model's module, which runs in the script's surroundings."""
        if executor is not None and (started := executor._starts(self.folder)):
            from .imports import check_imports

            modules = [model.partition(":")[0]] if model and not model.lower().endswith(MODEL_FILES) else []
            check_imports(self.findings, self.entries["executor"], self.folder, *started, modules)

    def workflows(self, sites: tuple[str, ...] | None, job_params: Mapping[str, Any]) -> Iterator[Workflow]:
        listed = self.entries.get("workflows", self.root)
        if not isinstance(listed.value, list) or not listed.value:
            self.fault(listed, "a job needs 'workflows:', a list with at least one entry such as '- use: swarm'.")
            return
        if len(listed.value) > MAX_WORKFLOWS:
            self.fault(listed, f"a job can have at most {MAX_WORKFLOWS} workflows, not {len(listed.value)}.")
            return
        names = set()
        for node in listed.value:
            if not isinstance(node.value, dict) or "use" not in node.value:
                self.fault(node, "each workflow needs 'use:', as in '- use: swarm'. Only its first line has a dash.")
                continue
            entries = dict(node.value)
            use_node = entries.pop("use")
            name_node = entries.pop("name", use_node)
            use = read(use_node, str, "use", self.findings)
            if use is INVALID or (name := read(name_node, str, "name", self.findings)) is INVALID:
                continue
            if name in names:
                self.fault(name_node, f"two workflows are called {name!r}. Give each its own 'name:'.")
            elif name_node is not use_node and (fault := label_fault(name)):
                self.fault(name_node, f"a workflow's name {fault}")
            elif name in ("job", "params"):
                self.fault(name_node, f"a workflow cannot be called {name!r}, which overrides have another use for.")
            names.add(name)
            self.uses[name] = use_node
            if controller := self.controller(name, use, Node(entries, use_node.source, use_node.line), sites):
                own = None if _declares_params(type(controller)) else node.value.get("params")
                yield Workflow(name, use, controller, self.workflow_params(own, job_params) if own else {})

    def missing_functions(self, needs: set[str]) -> Iterator[str]:
        """Words for each function among a workflow's `needs` that the job is sure to lack."""
        for name in sorted(need.removeprefix("call:") for need in needs if need.startswith("call:")):
            if self.functions is not None and name not in self.functions:
                if self.functions:
                    yield f"{name!r}, which the job's module lacks.{suggest(name, self.functions)}"
                else:
                    yield f"{name!r}. That takes a module which has it, as in 'executor: {{module: task}}'."

    def workflow_params(self, node: Node, job_params: Mapping[str, Any]) -> dict[str, Any]:
        params = read(node, dict[str, Any] | None, "params", self.findings)
        if params is INVALID or not isinstance(node.value, dict):
            return {}
        # With a misspelt `split`, say, the workflow would run on the job's value, and nothing would show it.
        for key, entry in node.value.items():
            if key not in job_params and (hint := self.findings.hints.suggest(key, job_params)):
                self.findings.note(entry, f"the job's params have no {key!r}, so this one replaces nothing.{hint}")
        return dict(params)

    def controller(self, name: str, use: str, node: Node, sites: tuple[str, ...] | None) -> ServerSideController | None:
        assert isinstance(node.value, dict)
        # Without classes of its own, the job must not be able to replace a module that a built-in workflow imports.
        has_own_classes = self.brings_plugins or any(classes_named_by({**node.value, "use": Node(use, "")}))
        known = self.known_workflows.get(use)
        with importable(self.folder) if has_own_classes and not known else nullcontext(), self.blaming(node):
            cls = known or workflow_class(use, self.folder, self.plugins.workflows)
            if "secure" in node.value and "secure" not in declared(cast(type, cls)):
                advice = "Write it without indentation in job.yaml, or set job.secure."
                self.fault(node.value.pop("secure"), f"secure is a key of the whole job, and not of {name}. {advice}")
            if not _declares_params(cls):
                node.value.pop("params", None)
            check = partial(site_arguments.faults, sites=sites, fewest=self.fewest, hints=self.findings.hints)
            controller = self.configure(cls, node, name, check)
            if controller is None or controller._is_skipped():
                return None
            for lack in sorted({self.lacks[need] for need in self.lacks.keys() & controller.needs()}):
                self.fault(node, f"{name} needs {lack}.")
            if cls._secure_by_default and not self.secure and "secure" not in self.entries:  # named as module:Class
                self.fault(node, f"{name} is a study of the job's own. Say 'secure: true' or 'secure: false'.")
            for function in self.missing_functions(controller.needs()):
                self.fault(node, f"{name} calls the function {function}")
            for argument, warning in controller.foresee():
                self.findings.note(node.value.get(argument, node), warning)
            for argument, fault in private.workflow_faults(Workflow(name, use, controller)):
                self.fault(node.value.get(argument, node), fault, fault)
            if self.secure:
                self.check_secure(Workflow(name, use, controller), node.value, node, sites)
            return controller
        return None

    def check_all_or_none_private(self, workflows: Sequence[Workflow]) -> None:
        for name, fault in private.mixture_faults(workflows):
            self.fault(self.uses[name], fault, fault)

    def check_secure(
        self, workflow: Workflow, arguments: Mapping[str, Node], node: Node, sites: Sequence[str] | None
    ) -> None:
        """Record what keeps the workflow from being secure, by itself or beside the job's first."""
        faults = list(secure.workflow_faults(workflow.name, workflow.controller))
        if not faults:
            self.first_secure = self.first_secure or workflow
            faults = list(secure.cohort_faults(self.first_secure, workflow, sites))
        for argument, fault in faults:
            self.secure_fault(arguments.get(argument, node), fault)

    def configure(
        self, cls: type[C], node: Node, owner: str, check: Callable[[C], Iterable[tuple[str, str]]]
    ) -> C | None:
        """An instance with those arguments that are sound, or None if a required one is missing or has a fault."""
        assert isinstance(node.value, dict)
        arguments = declared(cast(type, cls))
        values = read_arguments(node, arguments, owner, self.findings)
        if any(argument.default is REQUIRED and name not in values for name, argument in arguments.items()):
            return None
        made = cls(**values)
        if isinstance(made, ServerSideController):
            made._secure = self.secure
        for argument, fault in check(made):
            if argument in values or argument not in node.value:
                # A built-in executor's checks run none of the job's code and quote no data, so a site may share them.
                built_in = cls.__module__.startswith("ccwf.executors.")
                self.fault(node.value.get(argument, node), fault, fault if built_in else None)
        return made

    @contextmanager
    def blaming(self, node: Node) -> Iterator[None]:
        """Turn whatever the block raises into a fault at `node`. It may run the job's own code."""
        try:
            yield
        except (Exception, SystemExit) as error:
            for fault in error.faults if isinstance(error, ConfigError) else [describe(error, self.folder)]:
                self.fault(node, fault, outline(error, self.folder))


def _declares_params(workflow: type) -> bool:
    """Whether a job's own workflow has an argument named `params`. The key then sets that argument and nothing else."""
    return "params" in declared(workflow)


def _check_model_function(model: str, folder: Path) -> None:
    module, _, path = model.partition(":")
    function = path.partition(".")[0]
    if not all(part.isidentifier() for part in path.split(".")):
        raise Error(f"model must be module:function, or a .safetensors, .npz or .pt file, not {model!r}.")
    names = defined_names(folder, module)
    if names is not None and function not in names:
        raise Error(f"the module {module!r} does not define {function!r}.{suggest(function, names)}")


def _check_model_file(model: str, folder: Path) -> None:
    if Path(model).is_absolute() or model.startswith("~") or ".." in Path(model).parts:
        raise Error(f"the model file {model!r} must be inside the job folder, or at a site under '{{data}}/'.")
    if not any(path.is_file() for path in folder.glob(glob.escape(model).replace("{site}", "?*"))):
        nearby = (str(path.relative_to(folder)) for path in (folder / model).parent.glob("*"))
        raise Error(f"the job folder has no model file {model!r}.{suggest(model, nearby)}")
