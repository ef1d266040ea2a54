"""What `--set` reaches in a Flower app: its run config, the host, the workflow's timeouts and some keys of the job."""

import json
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from ...config.tree import Findings, Node
from ...config.typed_values import BOOLEANS, free_scalar
from ...errors import suggest
from ...options import override
from .project import MAX_DOTS, Value, value_fault

WORKFLOW = "flower"
HOST = f"{WORKFLOW}.host"
NAME = "job.name"
_TIMEOUTS = (
    "configure_task_timeout",
    "start_task_timeout",
    "end_workflow_timeout",
    "max_status_report_interval",
    "progress_timeout",
)
_USUAL = ("job.sites", "job.seed", *(f"{WORKFLOW}.{name}" for name in _TIMEOUTS))  # read as in any job
_ONLY_OFF = {  # the keys that may be set only to what they are anyway
    "job.secure": "a Flower app cannot be secure, whatever mods it has: its ServerApp is given each site's reply.",
    "job.wait_for_sites": "a Flower app cannot wait for sites that are away: its ServerApp would not outlive the wait.",
}
_REFUSED = {
    f"{WORKFLOW}.num_rounds": "the ServerApp decides how many rounds there are. Set the key of the run config that it "
    "reads, such as num-server-rounds.",
    f"{WORKFLOW}.min_clients": "the ServerApp decides how many replies it needs, by the arguments of its strategy.",
    f"{WORKFLOW}.starting_client": f"the site that runs the ServerApp is set by {HOST}.",
    f"{WORKFLOW}.result_clients": f"the results are where the ServerApp runs, which is set by {HOST}.",
    f"{WORKFLOW}.participating_clients": "every site of the job is a node. Name them in job.sites.",
}
_TAGS = {"!!bool": bool, "!!int": int, "!!float": float, "!!null": type(None)}


@dataclass
class AppSettings:
    """An app's overrides, sorted by what they reach."""

    run_config: dict[str, Value]
    """With the overrides in effect."""
    usual: dict[str, str] = field(default_factory=dict)
    """The overrides that are left for the reader of any job."""
    values: dict[str, Value] = field(default_factory=dict)
    """What each of the others was read as."""
    replaced_text: list[str] = field(default_factory=list)
    """The keys of those that took the place of text, and so are not left open by an approval."""


def read_settings(overrides: Mapping[str, str], defaults: Mapping[str, Value], findings: Findings) -> AppSettings:
    settings = AppSettings(dict(defaults))
    for key, text in overrides.items():
        node = Node(text.strip(), override(key))
        name = key.removeprefix("params.") if key.removeprefix("params.") in defaults else key
        if key in _USUAL:
            settings.usual[key] = text
        elif key in (HOST, NAME):
            settings.values[key] = as_text(text)
            settings.replaced_text.append(key)
        elif key in _ONLY_OFF:
            if _is_off(text):
                settings.usual[key] = text
            else:
                findings.fault(node, _ONLY_OFF[key])
        elif name not in defaults:
            findings.fault(node, _REFUSED.get(key) or _unknown(key, defaults, findings))
        elif (value := _read_value(text.strip(), defaults[name], node, findings)) is not None:
            settings.run_config[name] = settings.values[key] = value
            if isinstance(defaults[name], str):
                settings.replaced_text.append(key)
    return settings


def as_text(text: str) -> str:
    """An override without its quotes, if it has any."""
    quoted = _quoted(text.strip())
    return text.strip() if quoted is None else quoted


def _is_off(text: str) -> bool:
    value = free_scalar(text.strip().rpartition(" ")[2], "bool")
    return isinstance(value, int | float) and not value


def _unknown(key: str, defaults: Mapping[str, Value], findings: Findings) -> str:
    known = findings.hints.candidates([*defaults, HOST, NAME, *_USUAL])
    longer = [name for name in known if name.endswith(f".{key}")]
    hint = f" Did you mean {longer[0]!r}?" if longer else suggest(key, known)
    keys = f" Keys are those of [tool.flwr.app.config], {HOST}, {WORKFLOW}'s timeouts, job.sites, job.seed and {NAME}."
    return f"the app has no such setting.{hint or keys}"


def _read_value(text: str, default: Value, node: Node, findings: Findings) -> Value | None:
    """The value as Flower reads it, as TOML, or None after a fault. Text that replaces text needs no quotes."""
    tag, _, untagged = text.partition(" ")
    value: object
    if (quoted := _quoted(text)) is not None:
        value = quoted
    elif tag == "!!str":
        value = as_text(untagged)
    elif tag in _TAGS:  # as a value from Python has
        value = free_scalar(untagged.strip(), tag[2:])
        if type(value) is not _TAGS[tag]:
            findings.fault(node, f"{untagged!r:.60} is no {tag}.")
            return None
    elif isinstance(default, str):
        value = text  # the shell has removed the quotes, and "1.10" must not become 1.1
        if isinstance(other := _toml(text), int | float):
            advice = f"Write '!!{type(other).__name__} {text}' if it is not."
            findings.note(node, f"{text!r} is read as text, like the value that it replaces. {advice}")
    elif (value := _unquoted(text, default)) is None:
        kind = "true or false" if isinstance(default, bool) else "a number"
        findings.fault(node, f"it replaces {kind}, and {text!r:.60} is none. For text, write it as '\"{text:.60}\"'.")
        return None
    if fault := value_fault(value):
        findings.fault(node, f"the value {fault}")
        return None
    assert isinstance(value, Value)
    return value


def _unquoted(text: str, default: Value) -> object:
    """The value of text that replaces a number or a boolean. Beside TOML's spellings, `True` and `.5` count."""
    if (value := _toml(text)) is not None:
        return value
    if isinstance(default, bool):
        return BOOLEANS.get(text.lower())
    value = free_scalar(text)
    return value if isinstance(value, int | float) else None


def _quoted(text: str) -> str | None:
    """The text within quotes. A value from Python is quoted as JSON, whose escapes are not all TOML's."""
    if not text.startswith(("'", '"')):
        return None
    with suppress(ValueError):
        return str(json.loads(text))
    value = _toml(text)
    return value if isinstance(value, str) else None


def _toml(text: str) -> object:
    """The value that the text spells in TOML, or None."""
    if "\n" not in text and text.count(".") <= MAX_DOTS:
        with suppress(ValueError, RecursionError):
            return tomllib.loads(f"value = {text}")["value"]
    return None
