"""Overrides, as by `--set KEY=VALUE`. Each travels as the text that was typed, and is grafted onto the job's tree."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..config.arguments import declared
from ..config.tree import Findings, Node
from ..config.typed_values import BOOLEANS, NULLS, doubt_reading, free_scalar
from ..config.yaml_reader import MAX_DEPTH, parse_yaml
from ..errors import ConfigError, escaped, suggest
from ..options import override
from ..protocol.plan import Workflow
from ..workflow.server_controller import ServerSideController

Slot = tuple[dict[str, Node], str]  # a place in the tree: a mapping's entries, and a key of it
_JOB_KEYS = ("seed", "sites", "stateless", "wait_for_sites", "secure")  # those that an override reaches as job.KEY
# The start of a value that is parsed as YAML: a quote, a list, a tag, or a mapping that is no placeholder.
_STRUCTURED = re.compile(r"""["'\[]|!!|\{(?!site\}|data\})""")
_TAGS = {bool: "!!bool ", int: "!!int ", float: "!!float ", type(None): "!!null "}


def parse_flags(flags: Sequence[str]) -> dict[str, str]:
    """The overrides of `--set` flags, in their order: `lr` and `params.lr` name one value, and the later wins."""
    overrides: dict[str, str] = {}
    faults = []
    for flag in flags:
        key, equals, text = (part.strip() for part in flag.partition("="))
        if not key or not equals:
            faults.append(escaped(f"--set {flag}: write KEY=VALUE, as in --set lr=0.05."))
        overrides.pop(key, None)
        overrides[key] = text
    if faults:
        raise ConfigError(*faults)
    return overrides


def from_values(values: Mapping[str, Any]) -> dict[str, str]:
    """Python values as override texts. A scalar is tagged, so that it keeps its type whatever it replaces."""
    overrides = {}
    faults = []
    for key, value in values.items():
        try:
            plain = _jsonable(value, 0)
            overrides[str(key)] = _TAGS.get(type(plain), "") + json.dumps(plain)
        except ValueError as error:
            faults.append(escaped(f"{override(str(key))}: {error}"))
    if faults:
        raise ConfigError(*faults)
    return overrides


def _jsonable(value: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"the value is nested more than {MAX_DEPTH} deep.")
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's scalars and arrays
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _jsonable(entry, depth + 1) for key, entry in value.items()}
    if isinstance(value, list | tuple | range):
        return [_jsonable(item, depth + 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{value} is not a finite number.")
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise ValueError(f"a value must be a number, text, a boolean, None, a list or a dict, not {type(value).__name__}.")


def apply_overrides(job: dict[str, Node], overrides: Mapping[str, str], findings: Findings) -> dict[str, Node]:
    """Change the job's entries in place, and return each override's node. Its value is checked with the rest."""
    applied = {}
    targets = _Targets(job, findings)
    for key, text in overrides.items():
        source = override(key)
        node = Node(text.strip(), source)
        try:
            # Anything else is taken as typed, because the shell has removed the quotes around "@none" or "#fff".
            if _STRUCTURED.match(text.strip()):
                node = parse_yaml(text.strip(), source, findings, numbered=False)
        except ConfigError as error:
            findings.fault(node, str(error).removeprefix(node.says("")))
            continue
        if slot := targets.find(key, node):
            entries, name = slot
            findings.replaced.append((key, entries.get(name)))
            entries[name] = applied[key] = node
    return applied


def replacing_more_than_numbers(
    replaced: Iterable[tuple[str, Node | None]], workflows: Sequence[Workflow]
) -> tuple[str, ...]:
    """The keys of the overrides that took the place of text, a list, a mapping or null, written or by default.

    A site that approves code lets only numbers and booleans change.
    """
    defaults: dict[str, object] = {f"job.{name}": 0 for name in _JOB_KEYS}  # each is a number or a boolean by default
    for name, _, controller, _ in workflows:
        kind: type = type(controller)
        defaults |= {f"{name}.{key}": argument.default for key, argument in declared(kind).items()}

    def old_value(key: str, old: Node | None) -> object:
        if old is None:
            return defaults.get(key)
        if not isinstance(old.value, str):
            return old.value
        # An argument has a type, by which `yes` is a boolean and `1_000` a number. In params they are text.
        return free_scalar(old.value, old.tag or ("bool" if key in defaults else ""))

    return tuple(key for key, old in replaced if not isinstance(old_value(key, old), int | float))


class _Targets:
    """The places in a job's tree that overrides can name. Finding one does not depend on how many there are."""

    def __init__(self, job: dict[str, Node], findings: Findings) -> None:
        self._job = job
        self._findings = findings
        self._workflows = dict(_workflows(job))

    def find(self, key: str, node: Node) -> Slot | None:
        """The place that an override's key names, or None after a fault."""
        if slot := self._setting(key):
            return slot
        if slot := self._param_of_workflow(key):
            _follow_type(slot[0][slot[1]], node, self._findings)
            return slot
        for path in (key.removeprefix("params."), key):
            if slot := _slot_at(self._job.get("params"), path):
                _follow_type(slot[0][slot[1]], node, self._findings)
                self._note_if_hidden(path, node)
                return slot
        known = self._findings.hints.candidates(self._keys())
        longer = [name for name in known if name.endswith(f".{key}")]
        hint = f" Did you mean {longer[0]!r}?" if longer else suggest(key, known)
        keys = (
            " Keys are those under params, job.seed, job.sites, job.stateless, job.wait_for_sites, job.secure "
            "and <workflow name>.<argument>."
        )
        self._findings.fault(node, f"the job has no such setting.{hint or keys}")
        return None

    def _setting(self, key: str) -> Slot | None:
        for name, argument in _splits(key):
            if (workflow := self._workflows.get(name)) is None or argument in ("use", "name"):
                continue
            # Any argument is accepted here. Only the workflow's class knows them all, and it refuses a wrong one later.
            if argument in workflow or re.fullmatch(r"\w+", argument):
                return workflow, argument
        return (self._job, key.removeprefix("job.")) if key in (f"job.{name}" for name in _JOB_KEYS) else None

    def _param_of_workflow(self, key: str) -> Slot | None:
        for name, rest in _splits(key):
            if (workflow := self._workflows.get(name)) is not None and rest.startswith("params."):
                if "params" in self._job:
                    _inherit(rest, workflow, {"params": self._job["params"]})
                if slot := _slot_at(workflow.get("params"), rest.removeprefix("params.")):
                    return slot
        return None

    def _note_if_hidden(self, path: str, node: Node) -> None:
        """Say which workflows an override of one of the job's params does not reach, as they have their own value."""
        for name, workflow in self._workflows.items():
            if (slot := _slot_at(workflow.get("params"), path)) and not isinstance(slot[0][slot[1]].value, dict):
                self._findings.note(node, f"{name} keeps its own value. To change that one, set {name}.params.{path}.")

    def _keys(self) -> Iterator[str]:
        params = list(_dotted_keys("params", self._job.get("params")))
        yield from params
        yield from (key.removeprefix("params.") for key in params)
        for name, workflow in self._workflows.items():
            yield from _dotted_keys(f"{name}.params", workflow.get("params"))
        yield from (f"job.{name}" for name in _JOB_KEYS)
        for name, workflow in self._workflows.items():
            arguments = (*declared(ServerSideController), *workflow)
            yield from (f"{name}.{argument}" for argument in arguments if argument not in ("use", "name"))


def _splits(key: str) -> Iterator[tuple[str, str]]:
    """The parts before and after each dot of a key, since a name may itself hold dots."""
    return ((key[: dot.start()], key[dot.end() :]) for dot in re.finditer(r"\.", key))


def _slot_at(node: Node | None, key: str) -> Slot | None:
    """The entry of a mapping, at any depth, that has the dotted `key`. Of two, it is the one that is written last."""
    if node is None or not isinstance(entries := node.value, dict):
        return None
    found = {name: slot for name, rest in _splits(key) if (slot := _slot_at(entries.get(name), rest))}
    if key in entries:
        found[key] = entries, key
    names = reversed(entries) if len(found) > 1 else found
    return next((found[name] for name in names if name in found), None)


def _inherit(key: str, own: dict[str, Node], inherited: dict[str, Node]) -> None:
    """Copy the entry with the dotted `key` from `inherited` to `own`, if that lacks it, so that it can be overridden.

    An override of one workflow's param is then read, and approved, by the value that it takes the place of.
    """
    if key in inherited:
        own.setdefault(key, inherited[key])
    for name, rest in _splits(key):
        if (entry := inherited.get(name)) is not None and isinstance(entry.value, dict):
            if name not in own or own[name].value in NULLS:
                own[name] = Node({}, entry.source, entry.line)
            if isinstance(nested := own[name].value, dict):
                _inherit(rest, nested, entry.value)


def _dotted_keys(prefix: str, node: Node | None) -> Iterator[str]:
    """The key of every entry within a mapping, at any depth."""
    if node is not None and isinstance(node.value, dict):
        for name, entry in node.value.items():
            yield f"{prefix}.{name}"
            yield from _dotted_keys(f"{prefix}.{name}", entry)


def _workflows(job: dict[str, Node]) -> Iterator[tuple[str, dict[str, Node]]]:
    listed = job["workflows"].value if "workflows" in job else []
    for node in listed if isinstance(listed, list) else []:
        if isinstance(node.value, dict) and (name := node.value.get("name") or node.value.get("use")):
            yield str(name.value), node.value


def _follow_type(old: Node, new: Node, findings: Findings) -> None:
    """Read an untagged override of a param as the boolean, text or list that it replaces."""
    if not isinstance(new.value, str) or new.tag or (new.value and new.value in NULLS):
        return
    replaced = free_scalar(old.value, old.tag) if isinstance(old.value, str) else old.value
    if isinstance(replaced, bool):
        new.value = {"1": "true", "0": "false"}.get(new.value, new.value)
        if new.value.lower() in BOOLEANS:
            new.tag = "bool"
        else:
            new.tag = "str"
            findings.fault(new, f"it replaces a boolean, so it must be true or false, not {new.value!r}.")
    elif isinstance(replaced, str):
        doubt_reading(old, findings)  # or `false` would become text for replacing an unquoted `on`
        new.tag = "str"
        if isinstance(other := free_scalar(new.value), int | float):
            advice = f"Write '!!{type(other).__name__} {new.value}' if it is not."
            findings.note(new, f"{new.value!r} is read as text, like the value that it replaces. {advice}")
    elif isinstance(replaced, int | float) and isinstance(free_scalar(new.value), str):
        new.tag = "str"
        advice = f"Write a number such as 1000 or 0.5, or '!!str {new.value}' for the text."
        findings.doubt(new, f"{new.value!r} would be read as text, but it replaces a number. {advice}")
    elif isinstance(replaced, int | float) and not new.value:  # as from a shell variable that is not set
        findings.doubt(new, "the value is empty, but it replaces a number. Write null for no value.")
    elif isinstance(replaced, list):
        new.value = [Node(part.strip(), new.source) for part in new.value.split(",") if part.strip()]
