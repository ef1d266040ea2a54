"""Parsing YAML into a tree. No scalar gets a type here, since `no` and `007` may well be names."""

import re

import yaml

from ..errors import ConfigError
from .tree import Findings, Node

MAX_DEPTH = 32
MAX_VALUES = 200_000
_TAGS = ("", "str", "int", "float", "bool", "null", "seq", "map")
_TOO_DEEP = f"values are nested more than {MAX_DEPTH} deep, or an alias contains itself."


def parse_yaml(text: str, source: str, findings: Findings, *, numbered: bool = True) -> Node:
    """The tree of the text's one document. `source` names it in messages, with line numbers if `numbered`.

    Raises a ConfigError if there is no tree to be had. Lesser faults, such as a repeated key, go to `findings`.
    """
    builder = _TreeBuilder(source, findings, numbered)
    try:
        documents = [root for root in yaml.compose_all(text, _Loader) if root.end_mark.index > root.start_mark.index]
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position)
        raise builder.refusal(line, f"YAML does not allow the character {text[error.position]!r}.") from None
    except yaml.MarkedYAMLError as error:
        raise builder.refusal(*_explain(error, text)) from None
    except RecursionError:
        raise builder.refusal(0, _TOO_DEEP) from None
    except (ValueError, OverflowError):
        raise builder.refusal(0, "an escape or a directive holds a number that is out of range.") from None
    if len(documents) > 1:
        raise builder.refusal(documents[1].start_mark.line, "a second document starts here. Remove the '---' above.")
    return builder.build(documents[0], documents[0].start_mark.line, 0) if documents else builder.node("", 0)


class _Loader(yaml.BaseLoader):
    """A loader that guesses no types, so that a node has a tag only where the author wrote one."""

    def resolve(self, kind: object, value: object, implicit: object) -> str:
        return ""


class _TreeBuilder:
    """A converter of PyYAML's nodes into ours, within limits of depth and size. The lines that it takes begin at 0."""

    def __init__(self, source: str, findings: Findings, numbered: bool) -> None:
        self.source = source
        self.findings = findings
        self.numbered = numbered
        self.count = 0  # of the values built so far

    def node(self, value: str | list[Node] | dict[str, Node], line: int, tag: str = "") -> Node:
        return Node(value, self.source, line + 1 if self.numbered else 0, tag)

    def refusal(self, line: int, message: str) -> ConfigError:
        return ConfigError(self.node("", line).says(message))

    def build(self, raw: yaml.Node, line: int, depth: int) -> Node:
        """Our node for PyYAML's. Each use of an alias gets its own copy, so an override changes one place only."""
        self.count += 1 + _weight(raw)
        if depth > MAX_DEPTH:
            raise self.refusal(line, _TOO_DEEP)
        if self.count > MAX_VALUES:
            raise self.refusal(line, f"there are more than {MAX_VALUES:,} values, counting each use of an alias.")
        tag = raw.tag.replace("tag:yaml.org,2002:", "!!")
        if tag.removeprefix("!!") not in _TAGS:
            raise self.refusal(line, f"the tag {tag!r} is not supported. Write a plain value, or quote the text.")
        if isinstance(raw, yaml.ScalarNode):
            if re.search("[\ud800-\udfff]", raw.value):  # JSON escapes some characters as two halves
                raw.value = raw.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            return self.node(raw.value, line, tag.removeprefix("!!") or ("str" if raw.style else ""))
        if isinstance(raw, yaml.SequenceNode):
            return self.node([self.build(item, item.start_mark.line, depth + 1) for item in raw.value], line)
        assert isinstance(raw, yaml.MappingNode)
        return self.node(self._entries(raw, depth), line)

    def _entries(self, raw: yaml.MappingNode, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: list[dict[str, Node]] = []  # of these, an earlier one's entry counts
        for key, value in raw.value:
            self.count += _weight(key)
            node = self.build(value, key.start_mark.line, depth + 1)
            if not isinstance(key, yaml.ScalarNode):
                self.findings.fault(node, "a key must be a name. Quote text that starts with '{' or '['.")
            elif key.value == "<<" and not key.style:
                for part in node.value if isinstance(node.value, list) else [node]:
                    if isinstance(part.value, dict):
                        merged.append(part.value)
                    else:
                        self.findings.fault(node, "'<<' merges mappings only, as in '<<: *defaults'.")
            elif key.value in own:
                first = f", first on line {own[key.value].line}" if self.numbered else ""
                self.findings.fault(node, f"{key.value!r} is given twice{first}.")
            elif raw.flow_style and value.value == "" and key.end_mark.index == value.end_mark.index:
                # YAML reads `{site}`, `{lr:0.1}` and the 1 of `{lr: 0,1}` as keys whose value is null.
                advice = "Write 'key: value' with the space, or quote the whole text."
                self.findings.fault(node, f"{key.value!r} is in braces, with no value. {advice}")
            else:
                own[key.value] = node
        return {key: entry for part in [*reversed(merged), own] for key, entry in part.items()}


def _weight(raw: yaml.Node) -> int:
    """How many more values a long text counts as, since aliases multiply it too."""
    return len(raw.value) // 100


def _explain(error: yaml.MarkedYAMLError, text: str) -> tuple[int, str]:
    """The line of a syntax error, counted from 0, and its likely cause."""
    mark = error.problem_mark
    assert mark is not None
    line = [*text.split("\n"), ""][text.count("\n", 0, mark.index)]
    if text[mark.index : mark.index + 1] == "\t":
        return mark.line, "YAML does not allow a tab here. Use spaces."
    if space := re.search(r"(?:^|[:-]) *[^\S \t\n]", text[: mark.index + 1], re.MULTILINE):
        return text.count("\n", 0, space.start()), f"{space[0][-1]!r} looks like a space but is none. Retype it."
    if bare := re.search(r"(?:^|[:,\[-])\s*((?:[@`%]|\{(?:site|data)\})[^\s,\]]*)", line):
        return mark.line, f'text that starts with {bare[1][0]!r} needs quotes: "{bare[1]}".'
    problem = f"this is not valid YAML: {error.problem}"
    if error.context and error.context_mark and error.context_mark.line != mark.line:
        problem += f" ({error.context} on line {error.context_mark.line + 1})"
    return mark.line, f"{problem}. Check the indentation, quotes and brackets, and that a space follows each ':'."
