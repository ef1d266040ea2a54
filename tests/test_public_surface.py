"""What a release's manual shows has to keep working, and nothing else is published.

formats/surfaces/<release>.txt lists the names that the release's manual shows, and is never changed. A function is
listed with its signature, and a class with the public classes that it derives from.
"""

import ast
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import ccwf

ROOT = Path(__file__).parents[1]
MODULES = ("ccwf", "ccwf.client", "ccwf.client.hf", "ccwf.client.lightning", "ccwf.testing")
NEED_LIGHTNING = ("FLCallback", "RestoreState", "logger")  # classes that are made from its own
PUBLIC = {
    f"{module.__name__}.{name}": None if name in NEED_LIGHTNING else getattr(module, name)
    for module in map(importlib.import_module, MODULES)
    for name in sorted(module.__all__)
}
FOR_MAINTAINERS = {"architecture.md", "wire.md"}
PAGES = [page for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")) if page.name not in FOR_MAINTAINERS]
MANUAL = [page.read_text() for page in PAGES]
# What the manual spells like a name in the package: modules, a group of entry points and a logger.
NOT_IN_ALL = {*MODULES, "ccwf.executors", "ccwf.workflows", "ccwf.engine"}
# Where the manual lists a class's members without its name, a word that stands for the class.
CALLED = {"Admin": "admin", "ClientSideController": "gather", "ServerSideController": "num_rounds"}


def members(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("ccwf")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    return {name for name in names if not name.startswith("_")}


def breaks(line):
    """Why a program that uses the name on this line of a surface would no longer work, or None."""
    path, parameters, bases = re.fullmatch(r"([\w.]+)(\(.*\))?(?:: (.*))?", line).groups()
    owner, _, name = path.rpartition(".")
    holder = pkgutil.resolve_name(owner)
    if name not in (members(holder) if inspect.isclass(holder) else holder.__all__):
        return "it is gone"
    if bases and not all(issubclass(getattr(holder, name), PUBLIC[base]) for base in bases.split(", ")):
        return "it has lost a base class"
    if parameters is None:
        return None
    released = inspect.signature(eval(f"lambda {parameters[1:-1]}: None")).parameters.values()
    today = [p.replace(annotation=p.empty) for p in inspect.signature(getattr(holder, name)).parameters.values()]
    for position, old in enumerate(released):
        if old not in (today[position : position + 1] if old.kind == old.POSITIONAL_OR_KEYWORD else today):
            return f"its parameter {old.name} has changed"
    required = [new for new in today if new.default is new.empty and new not in released]
    return f"it needs {required[0].name}" if required else None


def code_of(section):
    return " ".join(match[2] for match in re.finditer(r"(?s)(```|`)(.*?)\1", section))


def undocumented(public, pages):
    """The names that no page shows as code, and the members that no section shows together with their class."""
    sections = [section for page in pages for section in re.split(r"(?m)^## ", page)]
    shown = [section.partition("\n")[0] + " " + code_of(section) for section in sections]  # each heading counts too
    words_by_section = [set(re.findall(r"\w+", text)) for text in shown]
    # Such as `state` and `ccwf.client.state`, but not `ctx.state`.
    top_level = set(re.findall(r"(?<![\w.])(?:(?:ccwf|client|flare)\.)*(\w+)", " ".join(shown)))
    missing = []
    for path, value in public.items():
        name = path.rpartition(".")[2]
        if name not in top_level:
            missing.append(path)
        if inspect.isclass(value) and not issubclass(value, ccwf.Error):
            beside = set().union(*(words for words in words_by_section if words & {name, CALLED.get(name)}))
            inherited = set().union(*(members(base) for base in value.__bases__ if base in public.values()))
            missing += [f"{path}.{member}" for member in sorted(members(value) - inherited - beside)]
    return missing


def unpublished(pages):
    """The dotted names in ccwf that the pages show, and that are neither public nor a member of a public class."""
    known = {*PUBLIC, *NOT_IN_ALL}
    for path, value in PUBLIC.items():
        names = members(value) if inspect.isclass(value) else dir(value)
        known |= {f"{path}.{name}" for name in names if not name.startswith("_")}
    shown = {name for page in pages for name in re.findall(r"(?<![\w./-])ccwf(?:\.[A-Za-z_]\w*)+", page)}
    return shown - known


def used_by(source):
    """The dotted names in ccwf that a file imports from outside its package, or reaches as attributes of ccwf."""
    depth = len(source.relative_to(ROOT).parts) - 1
    for node in ast.walk(ast.parse(source.read_bytes())):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names if alias.name.startswith("ccwf."))
            case ast.ImportFrom(module, names, level) if level > depth or (not level and module.startswith("ccwf")):
                yield from (f"{module}.{alias.name}" for alias in names)
            case ast.Attribute(ast.Name("ccwf"), name):
                yield f"ccwf.{name}"


@pytest.mark.parametrize("surface", sorted(ROOT.glob("tests/formats/surfaces/*.txt")), ids=lambda path: path.stem)
def test_every_name_that_a_release_showed_still_works(surface):
    assert {line: why for line in surface.read_text().splitlines() if (why := breaks(line))} == {}


@pytest.mark.parametrize(
    "line",
    [
        "ccwf.vanished",
        "ccwf.Result.vanished",
        "ccwf.Result: ccwf.Error",
        "ccwf.connect(kit, *, timeout=6)",
        "ccwf.connect(folder)",
        "ccwf.to_torch()",
    ],
)
def test_a_name_that_no_longer_works_is_noticed(line):
    assert breaks(line)


def test_every_public_name_is_in_the_manual_and_every_member_beside_its_class():
    assert undocumented(PUBLIC, MANUAL) == []


@pytest.mark.parametrize(
    ("page", "missing"),
    [
        ("## Training\n`Update` has `model` and `score`.", []),
        ("## Training\n`Update` has `model`, and a score.", ["ccwf.Update.score"]),
        ("## Training\n`Update` has `model`.\n## Ranking\nEach `score` counts.", ["ccwf.Update.score"]),
        ("## Training\nAn Update has `model` and `score`.", ["ccwf.Update", "ccwf.Update.model", "ccwf.Update.score"]),
    ],
)
def test_a_word_in_prose_or_in_another_section_documents_nothing(page, missing):
    assert undocumented({"ccwf.Update": ccwf.Update}, [page]) == missing


def test_another_objects_attribute_of_the_same_name_documents_nothing():
    assert undocumented({"ccwf.client.state": None}, ["\nKeep it in `ctx.state`."]) == ["ccwf.client.state"]


def test_every_name_that_the_manual_shows_is_public():
    assert unpublished(MANUAL) == set()


def test_a_private_or_misspelt_name_in_the_manual_is_noticed():
    page = "Call `ccwf.simulate`, `ccwf.JobResult.load`, `ccwf.JobResult.lod` or `ccwf.job.load.load_job`."
    assert unpublished([page]) == {"ccwf.JobResult.lod", "ccwf.job.load.load_job"}


def test_the_scaffold_example_is_short_and_uses_only_what_the_manual_shows():
    folder = ROOT / "jobs" / "scaffold"
    assert len((folder / "scaffold.py").read_text().splitlines()) < 80
    used = {name for source in folder.glob("*.py") for name in used_by(source)}
    assert {"ccwf.TrainingClient", "ccwf.testing.Lose"} <= used <= PUBLIC.keys()
    tree = ast.parse((folder / "scaffold.py").read_text())
    own = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    assert {name for name in attributes - own if name.startswith("_")} == set()


def test_the_built_ins_use_only_public_names_the_training_base_and_the_hosts_of_scripts():
    for_scripts = ("ccwf.client.", "ccwf.execution.scripts.", "ccwf.job.integration.", "ccwf.workflow.source_scan.")
    for_training = ("ccwf.training.client.meanwhile", "ccwf.training.ranking.Ranking")
    for package, also in (("controllers", (*for_training, "ccwf.errors.shareable")), ("executors", for_scripts)):
        used = {name for source in (ROOT / package).rglob("*.py") for name in used_by(source)}
        assert "ccwf.Error" in used
        assert {name for name in used - PUBLIC.keys() if not name.startswith(also)} == set()
