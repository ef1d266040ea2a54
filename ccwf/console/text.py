"""Making text safe for a terminal. Text from jobs, sites and the server could hold control characters."""

from ..errors import escaped


def printable(text: str) -> str:
    """`text` with control characters escaped, and later lines indented so that none can pass for one of ours."""
    return "\n    ".join(map(escaped, text.expandtabs(4).replace("\r\n", "\n").rstrip("\n").split("\n")))


def label(text: str, limit: int = 40) -> str:
    """`text` on one line. A long one loses its middle, since similar names tend to differ at either end."""
    text = escaped(text)
    head = (limit - 3) // 2
    return text if len(text) <= limit else f"{text[:head]}...{text[head + 3 - limit :]}"
