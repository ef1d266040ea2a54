"""The pieces of HTML that the report lacks: links, and tables whose rows keep their identity between updates."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import TypeAlias

from ..console.text import printable
from ..report.html.markup import element


class Html(str):
    """Text that is HTML already. Any other is escaped where it is put in."""

    __slots__ = ()


Row: TypeAlias = Sequence[str | None]


def link(text: str, address: str) -> Html:
    return Html(f'<a href="{escape(address)}">{escape(printable(text))}</a>')


def styled(text: str, style: str) -> Html:
    return Html(element("span", text, style))


def command(line: str) -> Html:
    return Html(element("code", line))


def joined(*parts: str, between: str = " ") -> Html:
    return Html(between.join(map(_as_html, filter(None, parts))))


def keyed_table(table_key: str, head: Sequence[str], rows: Mapping[str, Row]) -> str:
    """A table without its empty columns, or nothing if it has no rows.

    By its key, dashboard.js knows a row again when others have come. Each cell carries its column's name, which a
    narrow screen shows in place of the head.
    """
    columns = {index: escape(name) for index, name in enumerate(head) if any(row[index] for row in rows.values())}
    lines = []
    for key, row in rows.items():
        cells = (f'<td data-name="{name}">{_as_html(row[index] or "")}</td>' for index, name in columns.items())
        lines.append(f'<tr data-key="{escape(key)}">{"".join(cells)}</tr>')
    header = "".join(f"<th>{name}</th>" for name in columns.values())
    body = f"<thead><tr>{header}</tr></thead><tbody>{''.join(lines)}</tbody>"
    return f'<table class="list" data-key="{escape(table_key)}">{body}</table>' if lines else ""


def _as_html(text: str) -> str:
    return text if isinstance(text, Html) else escape(printable(text))
