"""One configuration file becomes components, each checked against the catalog."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from ...config.arguments import REQUIRED
from ...config.tree import Findings, Node
from ...config.typed_values import INVALID, NULLS, read
from ...errors import suggest
from .catalog import KINDS
from .catalog.advice import ALTERNATIVES, FILLED_AT_THE_SITE, ONLY_DEFAULT, OTHER_FILTERS, UNSUPPORTED
from .catalog.kind import ComponentKind
from .syntax.substitutions import AT_THE_SITE

FILTERS = ("task_data_filters", "task_result_filters")
SECTIONS = ("workflows", "executors", "components", *FILTERS)
CLASS_KEYS = ("path", "class_path", "name")
_PACKAGES = ("nvflare.app_common", "nvflare.app_opt", "nvflare.fuel", "nvflare.metrics")
_KERAS_FEDOPT = "nvflare.app_opt.tf.fedopt_ctl.FedOpt"  # which has the name of the class for PyTorch
_KEYS = ("id", *CLASS_KEYS, "args", "config_type", "disabled")
# The kind of a component whose fault has been recorded. Whatever refers to such a component adds no second fault.
UNKNOWN = ComponentKind("unknown")


@dataclass(eq=False)
class Component:
    """One entry of a file that names one of NVFlare's classes."""

    name: str
    kind: ComponentKind
    node: Node
    given: dict[str, Node] = field(default_factory=dict)
    """The arguments that are not left empty."""
    values: dict[str, Any] = field(default_factory=dict)
    """The values of the arguments that the kind reads, with defaults for those that are not given."""

    def at(self, argument: str) -> Node:
        """The place at which to report a fault of the argument."""
        return self.given.get(argument, self.node)

    def passed(self) -> dict[str, Node]:
        """The given arguments that go on to the workflow, under ccwf's names for them."""
        names = (word.split(":") for word in self.kind.passes.split())
        return {name[-1]: self.given[name[0]] for name in names if name[0] in self.given}


@dataclass(frozen=True)
class Chain:
    """One entry of `task_data_filters` or `task_result_filters`."""

    node: Node
    on_results: bool
    tasks: list[Node]
    direction: str
    """`in`, `out`, `inout`, or empty for the direction in which such weights usually travel."""
    filters: list[Component]


def entries(node: Node | None) -> dict[str, Node]:
    """The entries of a mapping. Any other node has none."""
    return node.value if node and isinstance(node.value, dict) else {}


def is_empty(node: Node) -> bool:
    """Whether the value stands for the default: it is null, or "", [] or {}, which exported jobs write for that."""
    return not node.value or (node.tag != "str" and node.value in NULLS)


def class_of(node: Node) -> str:
    """The dotted name of a component's class, or an empty text."""
    return next((str(entries(node)[key].value).partition("#")[0] for key in CLASS_KEYS if key in entries(node)), "")


class Config:
    """The sections of config_fed_server or config_fed_client, whose variables have been replaced."""

    def __init__(self, app: str, root: Node, findings: Findings) -> None:
        self.app = app
        self.root = root
        self.findings = findings
        self.fault = findings.fault
        self.doubt = findings.doubt
        self.hints = findings.hints
        self.chains = [  # one that says `disabled` counts, since NVFlare runs its filters
            self._read_chain(node, on_results=section == "task_result_filters")
            for section in FILTERS
            for node in self._listed(root, section, disabled_too=True)
        ]
        self.nodes: dict[str, Node] = {}
        for number, node in enumerate(self._listed(root, "components")):
            id = str(entries(node).get("id", Node(f"#{number}", "")).value)
            if self.nodes.setdefault(id, node) is not node:
                self.fault(node, f"two components have the id {id!r}.")
        workflows = list(self._listed(root, "workflows"))
        ids = _ids_of_models([*self.nodes.values(), *workflows])
        ids += _ids_of_learners(self.nodes, list(self._listed(root, "executors")))
        own = {id for id in ids if isinstance(id, str)}
        self.components = {id: self._read(node) for id, node in self.nodes.items() if id not in own}
        listed = [self._read(node, "workflow") for node in workflows]
        self.workflows = [workflow for workflow in listed if workflow.kind.use or workflow.kind is UNKNOWN]
        """The workflows, without those that have no effect."""
        self.routes: dict[str, Component] = {}
        for node in self._listed(root, "executors"):
            self._add_executor(node)

    def route(self, task: str) -> Component | None:
        """The executor that takes the task: by its exact name, or else by the first pattern that matches."""
        matching = (executor for pattern, executor in self.routes.items() if fnmatchcase(task, pattern))
        return self.routes.get(task) or next(matching, None)

    def referred(self, owner: Component, role: str) -> Component | None:
        """The component that the owner's `<role>_id` names, if it has such an argument and the component is sound."""
        argument = f"{role.replace(' ', '_')}_id"
        if not (id := owner.values.get(argument)):
            return None
        if (found := self.components.get(id)) is None:
            hint = self.hints.suggest(id, self.components)
            self.fault(owner.at(argument), f"{owner.name}'s {argument} is {id!r}, and no component has that id.{hint}")
        elif found.kind.role not in (role, UNKNOWN.role):
            self.fault(owner.at(argument), f"{owner.name}'s {argument} names a {found.name}, which is no {role}.")
        return found if found and found.kind.role == role else None

    def _listed(self, parent: Node, key: str, *, disabled_too: bool = False) -> Iterator[Node]:
        node = entries(parent).get(key)
        if node and isinstance(node.value, list):
            yield from (item for item in node.value if disabled_too or not _is_disabled(item))
        elif node and not is_empty(node):
            self.fault(node, f"{key} must be a list.")

    def _read_chain(self, node: Node, *, on_results: bool) -> Chain:
        tasks = list(self._listed(node, "tasks"))
        filters = [self._read(item, "filter") for item in self._listed(node, "filters")]
        keys = ("tasks", "filters", "direction", "disabled")
        for key in entries(node).keys() - keys:
            self.fault(entries(node)[key], f"a chain of filters has no key {key!r}.{suggest(key, keys)}")
        sound = all(component.kind is not UNKNOWN for component in filters)
        if "filters" not in entries(node) or (filters and sound and not tasks):
            self.fault(node, "a chain needs 'filters', and the 'tasks' that they are for. No filter is skipped.")
        direction = entries(node).get("direction")
        text = str(direction.value).lower() if direction else ""
        if direction and text not in ("in", "out", "inout"):
            self.fault(direction, f"direction must be in, out or inout, not {direction.value!r:.60}.")
        return Chain(node, on_results, tasks if filters else [], text, filters)

    def _add_executor(self, node: Node) -> None:
        if not {"tasks", "executor"} <= entries(node).keys():
            self.fault(node, "each entry of executors needs 'tasks' and 'executor'.")
            return
        executor = self._read(entries(node)["executor"], "trainer", "controller")
        for task in self._listed(node, "tasks"):
            if self.routes.setdefault(str(task.value), executor) is not executor:
                self.fault(task, f"two executors take the task {task.value!r}.")

    def _read(self, node: Node, *roles: str) -> Component:
        path = class_of(node)
        module, _, name = path.rpartition(".")
        theirs = not module or module.startswith(_PACKAGES)
        for key in entries(node).keys() - _KEYS:
            self.fault(entries(node)[key], f"a component has no key {key!r}.{suggest(key, _KEYS)}")
        if not path:
            self.fault(node, "a component needs 'path' or 'name', to say which class it is.")
        elif not theirs or name not in KINDS or path == _KERAS_FEDOPT:
            near = {known: 0 for known in KINDS if theirs and known != name and abs(len(known) - len(name)) <= 2}
            advice = next(advice for pattern, advice in ALTERNATIVES.items() if re.search(pattern, name))
            where = next(entries(node)[key] for key in CLASS_KEYS if key in entries(node))
            what, advice = ("filter", OTHER_FILTERS) if "filter" in roles else ("component", advice)
            self.fault(where, f"ccwf cannot run the {what} {path}.{suggest(name, near)} {advice}")
        elif roles and KINDS[name].role not in roles:
            self.fault(node, f"{name} cannot stand here, as it is no {' or '.join(roles)}.")
        else:
            return self._with_arguments(Component(name, KINDS[name], node))
        return Component(name, UNKNOWN, node)

    def _with_arguments(self, component: Component) -> Component:
        """Fill in the component's `given` and `values` from its `args`, and record a fault for each wrong one."""
        name = component.name
        kind = component.kind
        arguments = entries(component.node).get("args")
        known = [*kind.reads, *kind.idle.split(), *(word.partition(":")[0] for word in kind.passes.split())]
        if arguments and not isinstance(arguments.value, dict) and not is_empty(arguments):
            self.fault(arguments, f"the args of {name} must be a mapping.")
        for key, node in entries(arguments).items():
            if key not in known:
                self.fault(node, f"{name} has no argument {key!r}.{suggest(key, known)}")
            elif key in UNSUPPORTED and not is_empty(node):
                self.fault(node, f"ccwf cannot honour {name}'s {key}. {UNSUPPORTED[key]}")
            elif not is_empty(node):
                component.given[key] = node
        for key, (hint, default) in kind.reads.items():
            value = read(component.given[key], hint, key, self.findings) if key in component.given else default
            if value is REQUIRED:
                self.fault(component.node, f"{name} needs the argument {key!r}.")
            elif key in component.given and value is not INVALID and (fault := _value_fault(component, key, value)):
                self.doubt(component.given[key], fault)
            component.values[key] = default if value is INVALID else value
        if any(value is REQUIRED for value in component.values.values()):
            component.kind = UNKNOWN
        for key in (entries(arguments).keys() - component.given.keys()) & set(kind.may_be_empty.split()):
            component.values[key] = ""
        if kind.note:
            self.findings.note(component.node, f"{name} {kind.note}")
        return component


def _ids_of_models(nodes: list[Node]) -> list[object]:
    """The ids by which persistors and optimizers name their models. Those components are classes of the job's own."""
    ids: list[object] = []
    for node in nodes:
        arguments = entries(entries(node).get("args"))
        ids += [arguments[key].value for key in ("model", "source_model") if key in arguments]
        if class_of(node).endswith("PTFedOptModelShareableGenerator") and "source_model" not in arguments:
            ids.append("model")
    return ids


def _ids_of_learners(nodes: dict[str, Node], executors: list[Node]) -> list[object]:
    """The ids of each ModelLearnerExecutor's learner, and of the job's own classes that its arguments name."""
    ids: list[object] = []
    for executor in (entries(node).get("executor") for node in executors):
        id = entries(entries(executor).get("args")).get("learner_id")
        if executor and id and class_of(executor).endswith("ModelLearnerExecutor") and str(id.value) in nodes:
            named = [str(argument.value) for argument in entries(entries(nodes[str(id.value)]).get("args")).values()]
            paths = {other: class_of(nodes[other]) for other in named if other in nodes}
            ids += [id.value, *(other for other, path in paths.items() if "." in path and path[:8] != "nvflare.")]
    return ids


def _value_fault(component: Component, key: str, value: Any) -> str | None:
    """What is wrong with a given argument, although it has the right type."""
    hint, default = component.kind.reads[key]
    if hint is bool and component.given[key].tag == "str":
        return f"{key} is text here, and NVFlare takes any text for true. Write true or false, with no quotes."
    if (advice := ONLY_DEFAULT.get((component.kind.role, key))) and value != default:
        return f"{key} cannot be {str(value).lower() if hint is bool else repr(value)}. {advice}"
    for name in AT_THE_SITE if key not in FILLED_AT_THE_SITE else ():
        if f"{{{name}}}" in str(value):
            return f"ccwf does not fill in {{{name}}} in {key}. Write the value out."
    try:
        re.compile(value if key == "exclude_vars" and isinstance(value, str) else "")
    except re.error as error:
        return f"exclude_vars is not a regular expression: {error}."
    return None


def _is_disabled(component: Node) -> bool:
    """Whether the component has `disabled: true`. As in NVFlare, the quoted text "true" disables nothing."""
    flag = entries(component).get("disabled")
    return flag is not None and flag.value == "true" and flag.tag != "str"
