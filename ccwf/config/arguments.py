"""Classes whose annotated attributes are arguments that a job folder can set."""

import copy
import functools
import math
import re
import typing
from typing import Any, ClassVar, Literal, NamedTuple, dataclass_transform

import msgspec

from ..errors import ConfigError, suggest

REQUIRED: Any = object()
_WORDS = {
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "bool": "true or false",
    "array": "a list",
    "object": "a mapping",
    "null": "null",
}


class Argument(NamedTuple):
    type: Any
    default: Any


@dataclass_transform(kw_only_default=True, eq_default=False)
class Configurable:
    def __init__(self, **given: Any) -> None:
        cls: type = type(self)
        arguments, owner = declared(cls), cls.__name__
        faults = [
            f"{owner} has no argument {name!r}.{suggest(name, arguments)}" for name in given if name not in arguments
        ]
        for name, argument in arguments.items():
            if name in given:
                try:
                    setattr(self, name, convert(given[name], argument.type))
                except ValueError as error:
                    faults.append(f"{owner}: {name} {error}")
            elif argument.default is REQUIRED:
                faults.append(f"{owner} needs the argument {name!r}.")
            else:
                setattr(self, name, copy.deepcopy(argument.default))
        if faults:
            raise ConfigError(*faults)


@functools.cache
def declared(cls: type) -> dict[str, Argument]:
    return {
        name: Argument(hint, getattr(cls, name, REQUIRED))
        for name, hint in typing.get_type_hints(cls, include_extras=True).items()
        if not name.startswith("_") and ClassVar not in (hint, typing.get_origin(hint))
    }


def convert(value: object, hint: Any) -> Any:
    """`value` as the type `hint`, or a ValueError whose text can follow the argument's name."""
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"must be a finite number, not {value}.")
    try:
        return msgspec.convert(value, hint)
    except msgspec.ValidationError as error:
        raise ValueError(_complaint(value, hint, str(error))) from None


def _complaint(value: object, hint: Any, reason: str) -> str:
    shown = repr(value) if len(repr(value)) <= 60 else f"{repr(value)[:57]}..."
    literals = [part for part in (hint, *typing.get_args(hint)) if typing.get_origin(part) is Literal]
    if literals and reason.startswith("Invalid enum value"):
        choices = [str(choice) for literal in literals for choice in typing.get_args(literal)]
        others = "a list or " if any(typing.get_origin(part) is list for part in typing.get_args(hint)) else ""
        return f"must be {others}{' or '.join(map(repr, choices))}, not {shown}.{suggest(str(value), choices)}"
    if bound := re.fullmatch(r"Expected `\w+` ([<>]=?) (\S+)", reason):
        words = {">=": "at least", ">": "more than", "<=": "at most", "<": "less than"}[bound[1]]
        return f"must be {words} {float(bound[2]):g}, not {shown}."
    if kinds := re.fullmatch(r"Expected `([\w |]+)`, got `\w+`", reason):
        return f"must be {' or '.join(_WORDS.get(kind, kind) for kind in kinds[1].split(' | '))}, not {shown}."
    return f"cannot be {shown}: {reason}."
