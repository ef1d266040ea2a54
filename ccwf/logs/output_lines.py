"""Cutting what a job prints into the lines of its log."""

import codecs
import re

MAX_LINE = 16_384  # characters; longer output is split
_UP_AND_DOWN = re.compile(r"(?:\x1b\[A){1,16}\n+")  # how a nested bar of tqdm returns to its own line


class OutputLines:
    """A reader of one stream of output. A line that is drawn again after `\\r`, as a bar is, gives its last state."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""

    def add(self, data: bytes) -> list[str]:
        """Take more output, and return the lines that it completes. Empty ones are left out."""
        text = _UP_AND_DOWN.sub("", self._unfinished + self._decoder.decode(data))
        *lines, unfinished = text.split("\n")
        drawn, carriage_return, drawing = unfinished.rpartition("\r")
        self._unfinished = _last_state(drawn) + carriage_return + drawing
        if len(drawing) >= MAX_LINE:
            lines.append(self._unfinished)
            self._unfinished = ""
        return _for_log(lines)

    def end_line(self) -> list[str]:
        """Return what has been printed since the last line break, as when the output ends."""
        line = self._unfinished + self._decoder.decode(b"", final=True)
        self._unfinished = ""
        return _for_log([line])


def _for_log(lines: list[str]) -> list[str]:
    return [line[at : at + MAX_LINE] for line in map(_last_state, lines) for at in range(0, len(line), MAX_LINE)]


def _last_state(line: str) -> str:
    """The last text that was drawn on the line. Spaces alone, with which a bar wipes itself out, do not count."""
    states = line.split("\r")
    return next((state for state in reversed(states) if state.strip()), states[-1])
