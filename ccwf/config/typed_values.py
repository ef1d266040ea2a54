"""Turning a tree of text into Python values. The type that is expected decides how each text is read."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from ..errors import suggest
from .arguments import REQUIRED, Argument, convert
from .tree import Findings, Node

INVALID: Any = object()  # what `read` returns for a node with a fault
NULLS = ("", "~", "null", "Null", "NULL")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TAGGED = {"str": str, "int": int, "float": float, "bool": bool, "null": NoneType}
_NUMBER = re.compile(r"[-+]?([0-9]+(_[0-9]+)*(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)", re.IGNORECASE)


def read_arguments(node: Node, arguments: Mapping[str, Argument], owner: str, findings: Findings) -> dict[str, Any]:
    """The entries of a mapping that are known and of the right type. Each of the others is a fault."""
    assert isinstance(node.value, dict)
    values = {}
    for name, entry in node.value.items():
        if name not in arguments:
            findings.fault(entry, f"{owner} has no argument {name!r}.{suggest(name, arguments)}")
        elif (value := read(entry, arguments[name].type, name, findings)) is not INVALID:
            values[name] = value
    for name, argument in arguments.items():
        if argument.default is REQUIRED and name not in node.value:
            findings.fault(node, f"{owner} needs the argument {name!r}.")
    return values


def read(node: Node, hint: Any, name: str, findings: Findings) -> Any:
    """Plain values that fit `hint`, or INVALID after recording why there are none."""
    before = len(findings.faults)
    value = _plain(node, hint, findings)
    if len(findings.faults) > before:
        return INVALID
    try:
        convert(value, hint)
    except ValueError as error:
        findings.fault(node, f"{name} {error}")
        return INVALID
    return value


def free_scalar(text: str, tag: str = "") -> Any:
    """A value for which no type is expected: YAML 1.2's core schema, except that `007` is text."""
    if tag == "str":
        return text
    if text in NULLS:
        return None
    if text.lower() in (BOOLEANS if tag == "bool" else ("true", "false")):
        return BOOLEANS[text.lower()]
    number = _number(text)
    if number is None or (not tag and re.search(r"_|^[-+]?0[0-9]", text)):
        return text
    return float(number) if tag == "float" else number


def doubt_reading(node: Node, findings: Findings) -> None:
    """Object to a scalar of no expected type if `free_scalar` would read it as something that was hardly meant."""
    assert isinstance(node.value, str)
    value = free_scalar(node.value, node.tag)
    if node.tag and not isinstance(value, _TAGGED.get(node.tag, ())):
        findings.doubt(node, f"{node.value!r:.60} is no !!{node.tag}. Correct the value, or remove the tag.")
    elif not node.tag and isinstance(value, str) and (advice := _likely_meant(value)):
        findings.doubt(node, f"{value!r} would be read as text. {advice}, or put it in quotes if it is text.")


def _plain(node: Node, hint: Any, findings: Findings) -> Any:
    """The node as dicts, lists and scalars. `hint` guides the reading here, and is enforced by the caller."""
    options = list(_options(hint))
    value: Any
    if isinstance(node.value, dict):
        value = {key: _plain(entry, _entry_hint(options, key), findings) for key, entry in node.value.items()}
    elif isinstance(node.value, list):
        value = [_plain(item, _item_hint(options) or Any, findings) for item in node.value]
    elif Any in options:
        value = free_scalar(node.value, node.tag)
        doubt_reading(node, findings)
    else:
        value = _scalar(node.value, node.tag, options)
        if isinstance(value, list):
            value = [_plain(Node(part, node.source, node.line), _item_hint(options), findings) for part in value]
    if isinstance(value, float) and not math.isfinite(value):
        findings.fault(node, f"{node.value!r:.60} is not a finite number within 64 bits.")
    findings.values[node] = value
    return value


def _scalar(text: str, tag: str, options: list[Any]) -> Any:
    """The text as the first of the expected types that it can be, or unchanged. Commas separate a list's items."""
    choices = [choice for option in options if get_origin(option) is Literal for choice in get_args(option)]
    kinds = {*map(type, choices), *(option for option in options if isinstance(option, type))}
    if text in choices or (tag == "str" and str in options):
        return text
    if tag != "str" and text in NULLS and (NoneType in kinds or str not in options or not text):
        return None
    if bool in kinds and text.lower() in BOOLEANS:
        return BOOLEANS[text.lower()]
    if kinds & {int, float} and (number := _number(text)) is not None:
        is_whole = abs(number) <= 2**53 and number == int(number)  # as `1e3` and `2.0` are
        return int(number) if is_whole and float not in kinds else number
    if str not in options and _item_hint(options):
        return [part.strip() for part in text.split(",") if part.strip()]
    return text


def _number(text: str) -> int | float | None:
    """The number that the text spells, if any. No message can carry more than 64 bits, so more counts as infinite."""
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    if re.fullmatch(r"0x[0-9a-fA-F]+|0o[0-7]+", text):
        whole = int(text, 0)
    elif not _NUMBER.fullmatch(text):
        return None
    elif re.search("[.eE]", text) or len(text) > 100:
        return float(text)
    else:
        whole = int(text)
    return whole if -(2**63) <= whole < 2**64 else math.inf


def _likely_meant(text: str) -> str | None:
    """Advice for a text that looks like a mistyped boolean, null or number."""
    if text.lower() in BOOLEANS:
        return f"Write {str(BOOLEANS[text.lower()]).lower()} for a boolean"
    if text != text.strip():
        return "Remove the invisible character"
    if text == "None":
        return "Write null for no value"
    if re.fullmatch(r"[-+\N{MINUS SIGN}]?[0-9]+([_,][0-9]+)+(\.[0-9]+)?|\N{MINUS SIGN}[0-9.]+", text):
        return "Write a number as 1000 or -0.5 and a list as [1, 2]"
    return None


def _options(hint: Any) -> Iterator[Any]:
    """The members of a union, or the one type that is no union, without their annotations."""
    if get_origin(hint) is Annotated:
        yield from _options(get_args(hint)[0])
    elif get_origin(hint) in (Union, UnionType):
        for option in get_args(hint):
            yield from _options(option)
    else:
        yield Any if hint is object else hint


def _item_hint(options: list[Any]) -> Any:
    """The type of a list's items, or None if no list is expected."""
    for option in options:
        kind = get_origin(option) or option
        if isinstance(kind, type) and issubclass(kind, Collection) and not issubclass(kind, str | bytes | Mapping):
            hints = [hint for hint in get_args(option) if hint is not ...]
            return hints[0] if hints and hints.count(hints[0]) == len(hints) else Any
    return None


def _entry_hint(options: list[Any], key: str) -> Any:
    """The type of a mapping's entry: a dict's value type, or that of a class's field."""
    for option in options:
        if get_origin(option) in (dict, Mapping):
            return get_args(option)[1]
        if isinstance(option, type) and option is not Any and key in (fields := get_type_hints(option)):
            return fields[key]
    return Any
