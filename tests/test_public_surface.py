"""What is published has to keep working. A line of public_surface.txt may be added, or gain an optional argument.

A class is listed with the public classes that it derives from, and without the members that it has from them unchanged.

python -m tests.test_public_surface > tests/public_surface.txt
"""

import ast
import importlib
import inspect
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODULES = ("ccwf", "ccwf.client", "ccwf.controllers", "ccwf.executors")
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in map(importlib.import_module, MODULES)
    for name in sorted(module.__all__)
}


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
    for path, value in PUBLIC.items():
        if inspect.isclass(value):
            bases = {name: base for name, base in PUBLIC.items() if base in value.__mro__[1:]}
            inherited = {member for base in bases.values() for member in members(base)}
            yield f"{path}: {', '.join(bases)}" if bases else path
            yield from (f"{path}.{member}" for member in members(value) if member not in inherited)
        else:
            yield f"{path}{signature(value)}" if inspect.isfunction(value) else path


def used_by(source):
    """The dotted names in ccwf that a file imports, or reaches as attributes of it."""
    for node in ast.walk(ast.parse(source.read_bytes())):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names if alias.name.startswith("ccwf."))
            case ast.ImportFrom(module, names, level) if level > 1 or (not level and module.startswith("ccwf")):
                yield from (f"{module}.{alias.name}" for alias in names)
            case ast.Attribute(ast.Name("ccwf"), name):
                yield f"ccwf.{name}"


def test_the_public_names_and_signatures_are_those_on_record():
    assert list(surface()) == Path(__file__).with_name("public_surface.txt").read_text().splitlines()


def test_every_public_name_is_in_the_manual():
    text = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    code = " ".join(match[2] for match in re.finditer(r"(?s)(```|`)(.*?)\1", text))
    words = set(re.findall(r"\w+", code))
    paths = (re.match(r"[\w.]+", line)[0] for line in surface())
    assert [path for path in paths if path.rpartition(".")[2] not in words] == []


def test_the_built_ins_use_only_public_names_and_the_other_end_of_the_client():
    for package, also in (("controllers", ()), ("executors", "ccwf.client.")):
        used = {name for source in (ROOT / package).glob("*.py") for name in used_by(source)}
        assert "ccwf.Error" in used
        assert {name for name in used - PUBLIC.keys() if not name.startswith(also)} == set()


if __name__ == "__main__":
    print(*surface(), sep="\n")
