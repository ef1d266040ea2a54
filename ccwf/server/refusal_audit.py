"""Refusals in the audit trail, at a rate with which nobody can fill the disk or crowd out another's."""

import time
from collections.abc import Callable

from ..errors import escaped
from ..job_store.store import Store
from ..logs import log

WINDOW = 60.0  # seconds in which the same refusal is written once
MAX_EACH = 100  # entries of one member, or of all strangers together, in a window


class RefusalAudit:
    def __init__(self, store: Store, clock: Callable[[], float] = time.monotonic) -> None:
        self._store, self._clock, self._since = store, clock, clock()
        self._written: dict[str | None, set[tuple[str, ...]]] = {}

    def add(self, who: str, action: str, target: str, reason: str, *, stranger: bool = False) -> None:
        if (now := self._clock()) > self._since + WINDOW:
            self._written, self._since = {}, now
        entry = (who, action, target, escaped(reason[:400]))
        written = self._written.setdefault(None if stranger else who, set())
        if entry not in written and len(written) < MAX_EACH:
            written.add(entry)
            log.warning("refused %s, who tried to %s: %s", who, escaped(f"{action} {target}".strip()), entry[3])
            self._store.audit(who, action, target, f"refused: {entry[3]}")
