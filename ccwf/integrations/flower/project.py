"""Reading the pyproject.toml of a Flower app."""

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...config.text_file import read_text
from ...config.tree import Findings, Node
from ...errors import ConfigError, suggest

Value = bool | int | float | str  # of a run config
MAX_CHARACTERS = 2**17
MAX_DOTS = 1000  # in one line. What `tomllib` needs for a dotted key grows with the square of its parts
MAX_DEPTH = 32  # of the tables of a run config
_KINDS = {dict: "a table", str: "text in quotes", list: "a list of texts in quotes", int: "a whole number"}


@dataclass(frozen=True)
class AppProject:
    """What ccwf needs of an app's pyproject.toml. After a fault, a field is empty."""

    place: Node
    """The file, for messages. They name keys, since `tomllib` gives no lines."""
    name: str | None
    components: dict[str, str]
    """The references `serverapp` and `clientapp`."""
    run_config: dict[str, Value]
    """The keys of nested tables are joined by dots."""
    dependencies: list[str]
    include: list[str]
    exclude: list[str]
    supernodes: int | None
    """The size of the simulation in `[tool.flwr.federations]`, which older apps have."""


def read_project(path: Path, findings: Findings) -> AppProject:
    """Raises a ConfigError if the file is no TOML. Other faults go to `findings`."""
    place = Node("", str(path))
    tables = _Tables(_parse(read_text(path), place), place, findings)
    if not isinstance(tables.find("tool.flwr.app"), dict):
        raise ConfigError(place.says("it has no table [tool.flwr.app], so this is no Flower app."))
    return AppProject(
        place=place,
        name=tables.get("project.name", str),
        components=tables.components(),
        run_config=tables.run_config(),
        dependencies=tables.get("project.dependencies", list) or [],
        include=tables.patterns("fab-include"),
        exclude=tables.patterns("fab-exclude"),
        supernodes=tables.supernodes(),
    )


def value_fault(value: object) -> str | None:
    """Why a run config cannot hold this value, as words that can follow its key."""
    if not isinstance(value, Value):
        kind = {list: "a list", dict: "a table", type(None): "None"}.get(type(value), "a date or time")
        return f"must be a number, true, false or text, as in Flower, and not {kind}."
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return "is a whole number of more than 64 bits."
    return None


def _parse(text: str, place: Node) -> dict[str, Any]:
    if len(text) > MAX_CHARACTERS:
        raise ConfigError(place.says(f"the file has more than {MAX_CHARACTERS:,} characters."))
    for number, line in enumerate(text.split("\n"), start=1):
        if line.count(".") > MAX_DOTS:
            raise ConfigError(Node("", place.source, number).says(f"this line has more than {MAX_DOTS:,} dots."))
    try:
        return tomllib.loads(text)
    except ValueError as error:  # which a number of thousands of digits raises too
        raise ConfigError(place.says(f"this is not valid TOML: {error!s:.200}.")) from None
    except RecursionError:
        raise ConfigError(place.says("its lists or tables are nested too deeply.")) from None


class _Tables:
    """The parsed file, from which values are taken by their dotted keys and held to their types."""

    def __init__(self, document: dict[str, Any], place: Node, findings: Findings) -> None:
        self._document = document
        self._place = place
        self._findings = findings

    def find(self, key: str) -> object:
        return _at(self._document, key)

    def get(self, key: str, kind: type) -> Any:
        """The value, or None if it is missing or has a fault."""
        value = self.find(key)
        if type(value) is kind and (not isinstance(value, list) or all(isinstance(item, str) for item in value)):
            return value
        if value is not None:
            self._fault(f"{key} must be {_KINDS[kind]}, not {value!r:.60}.")
        return None

    def components(self) -> dict[str, str]:
        table = self.get("tool.flwr.app.components", dict) or {}
        if "agentapp" in table and "serverapp" not in table:
            self._fault("this is an AgentApp. ccwf runs apps that have a ServerApp and a ClientApp.")
            return {}
        references = {}
        for name, module in (("serverapp", "server_app"), ("clientapp", "client_app")):
            if name not in table:
                hint = suggest(name, table.keys() - {"serverapp", "clientapp"}).replace("Did you mean", "Is it")
                self._fault(f'[tool.flwr.app.components] needs a line such as {name} = "my_app.{module}:app".{hint}')
            elif (reference := self.get(f"tool.flwr.app.components.{name}", str)) is not None:
                references[name] = reference
        return references

    def run_config(self) -> dict[str, Value]:
        return dict(self._flattened(self.get("tool.flwr.app.config", dict) or {}, ()))

    def _flattened(self, table: Mapping[str, Any], above: tuple[str, ...]) -> Iterator[tuple[str, Value]]:
        for name, value in table.items():
            path = (*above, name)
            if isinstance(value, dict) and len(path) >= MAX_DEPTH:
                self._fault(f"[tool.flwr.app.config] is nested more than {MAX_DEPTH} deep.")
            elif isinstance(value, dict):
                yield from self._flattened(value, path)
            elif fault := value_fault(value):
                self._fault(f"{'.'.join(path)!r:.100} in [tool.flwr.app.config] {fault}")
            else:
                yield ".".join(path), value

    def patterns(self, key: str) -> list[str]:
        patterns: list[str] | None = self.get(f"tool.flwr.app.{key}", list)
        if patterns is not None and not (patterns and all(pattern.strip() for pattern in patterns)):
            self._fault(f"{key} must list at least one pattern, and no empty one. Remove the key if it has no use.")
            return []
        return patterns or []

    def supernodes(self) -> int | None:
        """That of the default federation, or else of the first that has one. A deployment has none."""
        federations = self.get("tool.flwr.federations", dict) or {}
        default = federations.get("default")
        for name in sorted(federations, key=lambda name: name != default):
            count = _at(federations[name], "options.num-supernodes")
            if type(count) is int:
                return count
            if count is not None:
                self._fault(f"num-supernodes of the federation {name!r:.60} must be {_KINDS[int]}, not {count!r:.60}.")
                break
        return None

    def _fault(self, message: str) -> None:
        self._findings.fault(self._place, message)


def _at(value: object, key: str) -> object:
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value
