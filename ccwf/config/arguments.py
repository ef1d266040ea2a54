"""Classes whose annotated attributes are arguments that a job folder can set."""

import copy
import functools
import math
import operator
import typing
from typing import Any, ClassVar, NamedTuple, dataclass_transform

import msgspec
from msgspec import inspect

from ..errors import ConfigError, suggest

REQUIRED: Any = object()
"""The default of an argument that has none."""

_LISTS = (inspect.CollectionType, inspect.TupleType, inspect.NamedTupleType)
_MAPPINGS = (inspect.DictType, inspect.StructType, inspect.DataclassType, inspect.TypedDictType)
# For each kind of value: what a message calls it, the annotations that ask for it, and the Python types that give it.
_KINDS: tuple[tuple[str, tuple[type, ...], tuple[type, ...]], ...] = (
    ("true or false", (inspect.BoolType,), (bool,)),
    ("a whole number", (inspect.IntType,), (int,)),
    ("a number", (inspect.FloatType,), (int, float)),
    ("text", (inspect.StrType,), (str,)),
    ("a mapping", _MAPPINGS, (dict,)),
    ("a list", _LISTS, (list, tuple, set, frozenset)),
    ("null", (inspect.NoneType,), (type(None),)),
)
_BOUNDS = {"ge": "at least", "gt": "more than", "le": "at most", "lt": "less than"}


class Argument(NamedTuple):
    """The annotation and the default of one argument."""

    type: Any
    default: Any


@dataclass_transform(kw_only_default=True, eq_default=False)
class Configurable:
    """A base class that takes its annotated public attributes as keyword arguments, and checks their types.

    Workflows and executors derive from it, so the annotations are all that job.yaml needs to know of them.
    """

    def __init__(self, **given: Any) -> None:
        cls: type = type(self)
        arguments = declared(cls)
        owner = cls.__name__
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
    """The arguments of a `Configurable` class, inherited ones included."""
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
        raise ValueError(_complaint(value, hint) or f"cannot be {_shown(value)}: {error}.") from None


def _complaint(value: object, hint: Any) -> str | None:
    """Why `value` does not fit `hint`, in the words of job.yaml. None leaves a rarer cause to msgspec's own words."""
    options = _options(inspect.type_info(hint))
    if choices := _missed_choices(value, options):
        return f"must be {choices}"
    if expected := _missed_bound(value, options) or _missed_kinds(value, options):
        return f"must be {expected}, not {_shown(value)}."
    return None


def _options(kind: inspect.Type) -> list[inspect.Type]:
    """The members of a union, or the one type that is no union."""
    if isinstance(kind, inspect.Metadata):
        return _options(kind.type)
    if isinstance(kind, inspect.UnionType):
        return [option for member in kind.types for option in _options(member)]
    return [kind]


def _missed_choices(value: object, options: list[inspect.Type]) -> str | None:
    """The choices of a `Literal` and the nearest of them, if the value or an item of it is none of them."""
    lists = [option for option in options if isinstance(option, inspect.CollectionType)]
    if lists and isinstance(value, list):
        item_options = _options(lists[0].item_type)
        return next(filter(None, (_missed_choices(item, item_options) for item in value)), None)
    choices = [choice for option in options if isinstance(option, inspect.LiteralType) for choice in option.values]
    others = _kinds_of(options)
    if not choices or _is_among(value, choices) or any(_is_of(value, types) for types in others.values()):
        return None
    listed = " or ".join([*(word for word in others if word != "null"), *map(repr, choices)])
    return f"{listed}, not {_shown(value)}.{suggest(str(value), map(str, choices))}"


def _missed_bound(value: object, options: list[inspect.Type]) -> str | None:
    """Such as "at least 1", for a number that is out of range."""
    for option in options:
        if isinstance(option, inspect.IntType | inspect.FloatType) and not _missed_kinds(value, [option]):
            for comparison, words in _BOUNDS.items():
                bound = getattr(option, comparison)
                if bound is not None and not getattr(operator, comparison)(value, bound):
                    return f"{words} {bound:g}"
    return None


def _missed_kinds(value: object, options: list[inspect.Type]) -> str | None:
    """Such as "a number or null", for a value that is of another kind altogether."""
    expected = _kinds_of(options)
    if any(_is_of(value, types) for types in expected.values()):
        return None
    return " or ".join(expected) or None


def _kinds_of(options: list[inspect.Type]) -> dict[str, tuple[type, ...]]:
    """The Python types that the options take, by what a message calls them."""
    return {
        word: python_types
        for word, annotations, python_types in _KINDS
        if any(isinstance(option, annotations) for option in options)
    }


def _is_of(value: object, types: tuple[type, ...]) -> bool:
    """Unlike `isinstance`, this takes no boolean for a number."""
    return bool in types if isinstance(value, bool) else isinstance(value, types)


def _is_among(value: object, choices: list[Any]) -> bool:
    return any(_is_of(value, (type(choice),)) and value == choice for choice in choices)


def _shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
