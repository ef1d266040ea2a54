"""What is published has to keep working. A line of public_surface.txt may be added, or gain an optional argument.

python -m tests.test_public_surface > tests/public_surface.txt
"""

import importlib
import inspect
from pathlib import Path

MODULES = ("ccwf", "ccwf.client", "ccwf.controllers", "ccwf.executors")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def members(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("ccwf")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(name for name in names if not name.startswith("_")):
        member = getattr(cls, name, None)
        yield f"{name}{signature(member)}" if inspect.isfunction(member) or inspect.ismethod(member) else name


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield f"{path}{signature(value)}" if inspect.isfunction(value) else path
            if inspect.isclass(value):
                yield from (f"{path}.{member}" for member in members(value))


def test_the_public_names_and_signatures_are_those_on_record():
    assert list(surface()) == Path(__file__).with_name("public_surface.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*surface(), sep="\n")
