"""The rules that keep the code easy to find one's way in. `make lint` checks the order of the packages."""

import ast
import re
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = {"ccwf": "ccwf", "controllers": "ccwf.controllers", "executors": "ccwf.executors"}
MAX_MODULES = 20


def read_sources():
    """The text of each module by its full name. A package's own module ends in `.__init__`."""
    return {
        ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]): path.read_text()
        for folder, package in PACKAGES.items()
        for path in (ROOT / folder).rglob("*.py")
        if "templates" not in path.relative_to(ROOT).parts
    }


SOURCES = read_sources()
CLASSES = [
    (module, node)
    for module, text in SOURCES.items()
    for node in ast.parse(text).body
    if isinstance(node, ast.ClassDef)
]


def imported_by(module, sources):
    """The modules of `sources` that an import anywhere in `module` names: late ones and those for typing too."""
    for node in ast.walk(ast.parse(sources[module])):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            names = [f"{base}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            parent = name.rpartition(".")[0]
            candidates = (name, f"{name}.__init__", parent, f"{parent}.__init__")
            if found := next((candidate for candidate in candidates if candidate in sources), None):
                yield found


def find_circle(sources):
    try:
        TopologicalSorter({module: set(imported_by(module, sources)) for module in sources}).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def test_no_modules_import_each_other_in_a_circle():
    assert find_circle(SOURCES) is None


@pytest.mark.parametrize(
    "back",
    [
        "from . import a",
        "import p.a",
        "if TYPE_CHECKING:\n    from .a import Thing",
        "def late():\n    from p.a import thing",
    ],
)
def test_each_kind_of_import_counts_towards_a_circle(back):
    sources = {"p.__init__": "", "p.a": "from .b import thing", "p.b": ""}
    assert find_circle(sources) is None
    assert set(find_circle(sources | {"p.b": back})) == {"p.a", "p.b"}


def test_no_folder_has_too_many_modules():
    paths = [path for top in (*PACKAGES, "tests") for path in (ROOT / top).rglob("*.py")]
    counts = Counter(str(path.parent.relative_to(ROOT)) for path in paths)
    assert counts["ccwf/runtime"] > 0
    assert {folder: count for folder, count in counts.items() if count > MAX_MODULES} == {}


def test_each_class_name_has_one_meaning():
    public = [(module, node.name) for module, node in CLASSES if not node.name.startswith("_")]
    counts = Counter(name for _, name in public)
    assert sorted((name, module) for module, name in public if counts[name] > 1) == []


def test_each_class_says_what_it_is():
    assert [f"{module}.{node.name}" for module, node in CLASSES if not ast.get_docstring(node)] == []


def test_the_architecture_page_names_only_files_and_classes_that_exist():
    page = (ROOT / "docs/explanation/architecture.md").read_text()
    files = re.findall(r"`([\w/]+(?:\.py|/))`", page)
    assert files
    assert [name for name in files if not (ROOT / "ccwf" / name).exists() and not (ROOT / name).exists()] == []
    members = {node.name: {getattr(item, "name", "") for item in node.body} for _, node in CLASSES}
    named = re.findall(r"`([A-Z][a-z]\w*)(?:\.(\w+))?`", page)
    assert named
    assert [(name, item) for name, item in named if name not in members or item not in members[name] | {""}] == []


def test_the_architecture_page_lists_every_package():
    page = (ROOT / "docs/explanation/architecture.md").read_text()
    packages = {module.split(".")[1] for module in SOURCES if module.count(".") > 1}
    assert sorted(package for package in packages if f"`{package}/`" not in page) == []
