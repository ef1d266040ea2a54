"""Looking up the next state in a table of transitions."""

from collections.abc import Mapping
from enum import Enum
from typing import TypeVar

State = TypeVar("State", bound=Enum)
Cause = TypeVar("Cause", bound=Enum)


class IllegalTransition(RuntimeError):
    """An attempt to make a move that a table lacks. It is a bug of the server, whatever the sites have sent."""


def next_state(table: Mapping[State, Mapping[Cause, State]], state: State, cause: Cause) -> State:
    if cause not in table[state]:
        raise IllegalTransition(f"{cause} cannot happen in {state}")
    return table[state][cause]
