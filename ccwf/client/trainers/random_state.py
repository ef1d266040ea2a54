"""The state of a process's random generators, as plain values. Only scripts that use PyTorch import this."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def capture() -> dict[str, Any]:
    """The global generators of Python, NumPy and PyTorch, and those of the GPUs if this process has used one."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],  # type: ignore[no-untyped-call]
    }


def restore(captured: Mapping[str, Any]) -> None:
    random.setstate(captured["python"])
    np.random.set_state(captured["numpy"])
    torch.set_rng_state(captured["torch"])
    if captured["cuda"] and torch.cuda.is_available():
        torch.cuda.init()  # type: ignore[no-untyped-call]  # or a seed that is still waiting would replace the states
        torch.cuda.set_rng_state_all(captured["cuda"][: torch.cuda.device_count()])
