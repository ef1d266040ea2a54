"""Taking a renewed kit.json into a daemon that is running."""

import asyncio
import math
import time
from collections.abc import Callable

from ..errors import ConfigError
from ..logs import log
from ..trust.certificates import Kind, day, expiry, signing_key
from .files import file_stamp
from .kit import KIT, Kit, expiry_warning, open_kit

DAY = 86400
LOOK_EVERY = 10.0  # seconds


class KitRenewal:
    """The keeper of a daemon's certificates. It puts renewed ones into `kit.identity`, and then calls `on_renewed`."""

    def __init__(self, kit: Kit, kind: Kind, on_renewed: Callable[[], None]) -> None:
        self._kit = kit
        self._kind = kind
        self._on_renewed = on_renewed
        self._stamp_read: tuple[int, ...] | None = None

    def reload(self) -> None:
        """Read the kit again, as the operator has asked, and log what has come of it."""
        self._stamp_read = None
        identity = self._kit.identity
        self.refresh()
        log.info("%s has read its kit again. Its certificate is valid until %s", identity.name, day(identity.expires))

    def refresh(self) -> None:
        """Read the kit if kit.json has changed. One that is unfit is logged, and changes nothing."""
        if (stamp := file_stamp(self._kit.directory / KIT)) == self._stamp_read:
            return
        self._stamp_read = stamp
        try:
            self._take(open_kit(self._kit.directory, self._kind))
        except ConfigError as error:
            log.warning("%s The last good kit stays in force.", error)

    async def until_expired(self) -> ConfigError:
        """Follow kit.json, warn daily while a renewal is due, and return the reason to stop if none comes in time."""
        identity = self._kit.identity
        warned = -math.inf
        while True:
            self.refresh()
            now = time.time()
            left = min(identity.expires, expiry(identity.root)) - now
            if warning := expiry_warning(identity, now):
                if left <= 0:
                    return ConfigError(warning)
                if now - warned >= DAY:
                    warned = now
                    log.warning("%s", warning)
            await asyncio.sleep(min(left + 1, LOOK_EVERY))

    def _take(self, new: Kit) -> None:
        kit = self._kit
        identity = kit.identity
        if _keys_of(new) != _keys_of(kit):
            raise ConfigError(f"{kit.directory} holds other keys now, which take a restart.")
        if (new.server, new.server_key) != (kit.server, kit.server_key):
            log.warning("%s has another address or key of the server now, which takes a restart", kit.directory / KIT)
        if (new.identity.certificate, new.identity.root) != (identity.certificate, identity.root):
            identity.renew(new.identity.certificate, new.identity.root)
            log.info("%s has taken its renewed kit, which is valid until %s", identity.name, day(identity.expires))
            self._on_renewed()


def _keys_of(kit: Kit) -> tuple[str | bytes, ...]:
    """What a renewal leaves as it is."""
    identity = kit.identity
    return identity.name, identity.curve.public, signing_key(identity.certificate), signing_key(identity.root)
