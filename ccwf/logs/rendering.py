"""Log entries as lines of text, made by structlog. No other module imports it, and this one only when it is needed."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Render: TypeAlias = Callable[[int, str, Mapping[str, object]], str]
"""A function from an entry's level, event and fields to its line."""

_LEVELS = ("debug", "info", "warning", "error", "critical")
_RESERVED = ("event", "level", "timestamp", "self")  # no field may take these names; `self` would clash in `bind`


def renderer(format_entry: Callable[[dict[str, Any]], str] | None = None) -> Render:
    """Make lines in JSON, or with `format_entry`. The keys are the fields, then `event`, `level` and `timestamp`."""
    import structlog

    # Every setting is given, since structlog fills the gaps from `structlog.configure`, which is the user's to call.
    logger = structlog.wrap_logger(
        structlog.ReturnLogger(),
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso", utc=True),
            (lambda _logger, _level, entry: format_entry(dict(entry)))
            if format_entry
            else structlog.processors.JSONRenderer(),
        ],
        wrapper_class=structlog.BoundLogger,
        context_class=dict,
    ).bind()

    def render(level: int, event: str, fields: Mapping[str, object]) -> str:
        name = _LEVELS[min(max(level, logging.DEBUG), logging.CRITICAL) // 10 - 1]
        bound = logger.bind(**{key: value for key, value in fields.items() if key not in _RESERVED})
        line: str = getattr(bound, name)(event)
        return line

    return render
