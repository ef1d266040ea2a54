"""What readers of result.json rely on. It is only checked against: a `JobResult` keeps the plain values."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct, convert

_Number: TypeAlias = float | None  # None stands for a value that was not finite


class ResultHeader(Struct):
    format: int


class _Score(Struct):
    examples: int
    metrics: dict[str, _Number]


class _Seconds(Struct):
    train: _Number = None
    transfer: _Number = None
    wait: _Number = None


class _Contribution(_Score):
    seconds: _Seconds


class _Round(Struct):
    round: int
    seconds: _Number
    contributors: dict[str, _Contribution]
    absent: dict[str, str]
    scores: dict[str, _Score]
    metrics: dict[str, _Number]


class _Best(Struct):
    round: int
    metric: str
    value: _Number


class _Workflow(Struct):
    name: str
    use: str
    rounds: list[_Round] = []
    best: _Best | None = None
    best_mode: Literal["max", "min"] | None = None
    evaluations: dict[str, dict[str, _Score]] = {}
    absent: dict[str, str] = {}


class _Model(Struct):
    sha256: str | None
    sites: list[str]
    round: int | None = None


class _Models(Struct):
    last: _Model | None = None
    best: _Model | None = None


class _Error(Struct):
    message: str
    site: str | None = None
    workflow: str | None = None
    round: int | None = None


class _Notice(Struct):
    time: _Number
    kind: str
    site: str | None
    round: int | None
    detail: str


class _Warning(Struct):
    site: str | None
    workflow: str
    round: int | None
    message: str


class _Logged(Struct):
    site: str
    workflow: str
    round: int
    name: str
    value: _Number
    step: int | None = None


class _Provenance(Struct):
    bundle: str
    overrides: dict[str, Any]
    seed: int
    version: str
    settings: dict[str, str] = {}
    simulated: bool = False


class _Parts(Struct):
    error: _Error | None
    workflows: list[_Workflow]
    models: _Models
    events: list[_Notice]
    logged: list[Any]
    provenance: _Provenance
    warnings: list[_Warning] = []


def check(document: dict[str, Any]) -> None:
    """Raises msgspec's ValidationError. The logged values are checked one by one, since there may be millions."""
    for entry in convert(document, _Parts).logged:
        convert(entry, _Logged)
