"""The seeds of the random generators that a whole process shares: Python's, NumPy's and PyTorch's.

Flower draws the noise for differential privacy from them, and the server knows the job's seed. So that seed is used
only in a simulation.
"""

import hashlib
import random
import secrets
import sys
from typing import Any

import numpy as np
from flwr.common.logger import update_console_handler
from flwr.supercore.object_ref import load_app

from ....errors import Error

_GIVEN_SEEDS = 2**32  # a seed below this was given by a person, since PyTorch draws its own from a far wider range


def import_app(reference: str, kind: type, seed: int | None) -> Any:
    """Import one half of the app from the working directory. `seed` is for the generators that it does not seed."""
    update_console_handler(colored=False)  # what Flower prints goes into files
    random.seed(seed)
    np.random.seed(None if seed is None else _words(seed))
    app = load_app(reference, ImportError)
    if not isinstance(app, kind):
        raise Error(f"{reference} is a {type(app).__name__}, and not a {kind.__name__}")
    torch = sys.modules.get("torch")
    if torch and seed is not None and torch.initial_seed() >= _GIVEN_SEEDS:
        torch.manual_seed(seed % _GIVEN_SEEDS)
    return app


class MessageSeeds:
    """A seed for each message of each node, made from the states that importing the ClientApp has left.

    So a message's numbers do not depend on what the process did before, and are as secret as those states are.
    """

    def __init__(self, seed: int | None) -> None:
        """`seed` is for a PyTorch that the app imports only later. Without one, that gets a secret."""
        self._python = random.getrandbits(128)
        self._numpy = np.random.bytes(16)
        torch = sys.modules.get("torch")
        self._torch = torch.initial_seed() if torch else secrets.randbits(128) if seed is None else seed

    def seed(self, *message: object) -> None:
        random.seed(_words(self._python, *message).tobytes())
        np.random.seed(_words(self._numpy, *message))
        if torch := sys.modules.get("torch"):
            torch.manual_seed(int(_words(self._torch, *message).view(np.uint64)[0]))


def _words(*parts: object) -> np.ndarray[Any, np.dtype[np.uint32]]:
    """A hash of the parts. NumPy takes a seed of more than 32 bits only in this form."""
    return np.frombuffer(hashlib.sha256(repr(parts).encode()).digest(), np.uint32)
