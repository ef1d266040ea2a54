"""Writing refusals to the audit trail."""

import time
from collections.abc import Callable

from ..errors import escaped
from ..job_store.store import Store
from ..logs import log

WINDOW = 60.0  # seconds in which the same refusal is written once
MAX_EACH = 100  # entries of one member, or of all strangers together, in a window


class RefusalAudit:
    """The limit on how many refusals are written, so that nobody can fill the disk by being refused.

    Each member has an allowance of their own, so that they cannot crowd out another's refusals either. All strangers
    share one, since a new key costs nothing.
    """

    def __init__(self, store: Store, clock: Callable[[], float] = time.monotonic) -> None:
        self._store = store
        self._clock = clock
        self._since = clock()  # when the current window began
        self._written: dict[str | None, set[tuple[str, ...]]] = {}  # in this window, by member or None

    def add(self, who: str, action: str, target: str, reason: str, *, stranger: bool = False) -> None:
        if (now := self._clock()) > self._since + WINDOW:
            self._written = {}
            self._since = now
        reason = escaped(reason[:400])
        entry = (who, action, target, reason)
        written = self._written.setdefault(None if stranger else who, set())
        if entry not in written and len(written) < MAX_EACH:
            written.add(entry)
            log.warning("refused %s, who tried to %s: %s", who, escaped(f"{action} {target}".strip()), reason)
            self._store.audit(who, action, target, f"refused: {reason}")
