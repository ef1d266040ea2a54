"""What each override has replaced. A site that approves code lets only numbers and booleans change."""

from collections.abc import Iterable, Sequence

from ..config.arguments import declared
from ..config.tree import Node
from ..config.typed_values import free_scalar
from ..protocol.plan import Workflow

_NUMBERS_BY_DEFAULT = ("job.seed", "job.sites", "job.stateless")


def replacing_more_than_numbers(
    replaced: Iterable[tuple[str, Node | None]], workflows: Sequence[Workflow]
) -> tuple[str, ...]:
    """The keys of the overrides that took the place of text, a list, a mapping or null, written or by default."""
    defaults: dict[str, object] = dict.fromkeys(_NUMBERS_BY_DEFAULT, 0)
    for name, _, controller in workflows:
        kind: type = type(controller)
        defaults |= {f"{name}.{key}": argument.default for key, argument in declared(kind).items()}

    def old_value(key: str, old: Node | None) -> object:
        if old is None:
            return defaults.get(key)
        if not isinstance(old.value, str):
            return old.value
        # An argument has a type, by which `yes` is a boolean and `1_000` a number. In params they are text.
        return free_scalar(old.value, old.tag or ("bool" if key in defaults else ""))

    return tuple(key for key, old in replaced if not isinstance(old_value(key, old), int | float))
