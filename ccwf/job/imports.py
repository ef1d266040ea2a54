"""The imports of a job's script that would fail, found without running it.

ccwf provides some packages to scripts: `ccwf.client`, and the small part of another framework that an integration
offers under that framework's name. This module reads the script and the job's modules that it imports, and looks up
each name that they use of those packages. Libraries are not looked for, since only the sites need them.
A line that is sure to run is refused. One that the job may never reach gets a note.
"""

import ast
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType, SimpleNamespace

from ..config.tree import Findings, Node
from .files.folder import working_tree
from .integration import ProvidedPackage, integrations

_Import = ast.Import | ast.ImportFrom
# Looking a name up takes NumPy's import, which would double the time of `ccwf check`. These are taken on trust.
_USUAL_IN_CLIENT = """init is_running receive send is_train is_evaluate is_submit_model get_site_name get_job_id
    get_task_name system_info log shutdown state state.get state.setdefault SummaryWriter FLModel ParamsType
    ParamsType.FULL ParamsType.DIFF MetaKey MetaKey.NUM_STEPS_CURRENT_ROUND"""
_USUAL_IN_TRACKING = ("SummaryWriter", "MLflowWriter", "WandBWriter")
_ANY_ERROR = {"Exception", "BaseException"}
_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError", *_ANY_ERROR}
_ATTRIBUTE_ERRORS = {"AttributeError", *_ANY_ERROR}


def check_imports(
    findings: Findings, place: Node, folder: Path, home: Path, command: Sequence[str] = (), modules: Iterable[str] = ()
) -> None:
    """Report at `place` the faults of what `command` starts and of `modules`, in the directory `home`."""
    reader = _Reader(folder, [home / "custom", home])
    for script in _scripts(command, home):
        reader.roots.insert(0, script.parent)
        reader.read(script, main=True)
    for flag, module in pairwise(command):
        if flag == "-m" and (path := reader.find(f"{module}.__main__") or reader.find(module)):
            reader.read(path, main=True)
    for path in filter(None, map(reader.find, modules)):
        reader.read(path, main=False)
    for fault, sure in reader.faults.items():
        if sure:
            findings.doubt(place, fault)
        else:
            findings.note(place, f"the script fails if it reaches {fault}")


def _scripts(command: Iterable[str], home: Path) -> Iterator[Path]:
    """The Python files of the job that a command names, itself or in a shell script."""
    for word in command:
        for name in dict.fromkeys([word, *re.split(r"[\s\"';=]+", word)]):  # as in `sh -c 'python train.py'`
            path = home / name
            with suppress(OSError, ValueError):
                if name.endswith(".py") and path.is_file():
                    yield path
                elif name.endswith(".sh") and path.is_file():
                    lines = re.sub(r"(?m)(^|\s)#.*", "", path.read_text(errors="replace"))
                    for inner in re.findall(r"[\w./-]+\.py\b", lines):
                        places = (directory / inner.lstrip("/") for directory in (home, path.parent))
                        yield from filter(Path.is_file, places)


class _Reader:
    """A reader that follows imports from file to file within the job folder. `roots` is the import path."""

    def __init__(self, folder: Path, roots: list[Path]) -> None:
        self.folder = folder.resolve()
        self._tree = working_tree(folder)
        self.roots = roots
        self.faults: dict[str, bool] = {}
        """Each fault with its file and line, and whether that line is sure to run."""
        self._seen: set[tuple[Path, bool]] = set()

    def find(self, module: str, roots: Sequence[Path] = ()) -> Path | None:
        """The file of a module of the job, if it has one."""
        stems = (root.joinpath(*module.split(".")) for root in roots or self.roots)
        paths = (path for stem in stems for path in (stem / "__init__.py", Path(f"{stem}.py")))
        with suppress(OSError):
            return next(filter(Path.is_file, paths), None)
        return None

    def read(self, script: Path, *, main: bool) -> None:
        """Note the faults of a file and of all that it imports. `main` says whether it runs as `__main__`."""
        waiting = [(script, main, True)]
        while waiting:
            path, main, sure = waiting.pop()
            path = Path(os.path.normpath(path))  # a link keeps its name, as it does in the bundle
            real = path.resolve()
            if (real, sure) in self._seen or not (path.is_relative_to(self.folder) and real.is_relative_to(self._tree)):
                continue
            self._seen.add((real, sure))
            try:
                tree = ast.parse(path.read_bytes())
            except SyntaxError as error:
                if not main:  # the executor's own check reports the script's syntax errors
                    self._fault(path, error.lineno or 1, f"{error.msg}.", sure)
                continue
            except (OSError, ValueError, RecursionError, MemoryError):
                continue
            statements = _unguarded(tree, _IMPORT_ERRORS, main, ast.stmt)
            imports = [node for node in statements if isinstance(node, _Import)]
            reached = _sure_to_run(tree) if sure else set()
            for node, fault in _missing_names(tree, imports, main):
                self._fault(path, node.lineno, fault, node in reached)
            for node in imports:
                waiting += ((module, False, node in reached) for module in self._own_modules(node, path))

    def _own_modules(self, node: _Import, importer: Path) -> Iterator[Path]:
        """The job's files that the import runs, the `__init__.py` of each package on the way included."""
        level = node.level if isinstance(node, ast.ImportFrom) else 0
        roots = importer.parents[level - 1 : level] if level else ()
        for name, _ in _imported(node):
            parts = name.split(".")
            prefixes = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
            yield from filter(None, (self.find(prefix, roots) for prefix in prefixes))

    def _fault(self, path: Path, line: int, message: str, sure: bool) -> None:
        fault = f"{path.relative_to(self.folder)}:{line}: {message}"
        self.faults[fault] = sure or self.faults.get(fault, False)


def _missing_names(tree: ast.Module, imports: list[_Import], main: bool) -> Iterator[tuple[ast.stmt | ast.expr, str]]:
    """Each import and each use of a name that a script would not find, with the fault to report."""
    bound: dict[str, str] = {}  # the file's own names for provided modules and their contents
    for node in imports:
        if isinstance(node, ast.ImportFrom) and node.level:
            continue
        for (name, module), alias in zip(_imported(node), node.names, strict=True):
            if _package_of(name) is None:
                continue
            if fault := _fault_of(name.removesuffix(".*"), module):
                yield node, fault
            elif alias.asname or isinstance(node, ast.ImportFrom):
                bound[alias.asname or alias.name] = name
            else:
                top = name.partition(".")[0]
                bound[top] = top
    if not bound:
        return
    for name in _assigned(tree):  # a name that is also assigned may stand for anything
        bound.pop(name, None)
    for use in _unguarded(tree, _ATTRIBUTE_ERRORS, main, ast.AST):
        first, *rest = _dotted(use)
        if rest and first in bound and (fault := _fault_of(".".join([bound[first], *rest]), module="")):
            assert isinstance(use, ast.Attribute)
            yield use, fault


def _fault_of(name: str, module: str) -> str | None:
    """What to report if a provided package lacks the dotted `name`. `module` is the part that has to be a module."""
    package = _package_of(name)
    if package is None:
        return None
    usual = usual_names(package)
    if (name in usual or any(name in names for names in usual.values())) and module in ("", *usual):
        return None
    part = missing_part(package, name, module)
    if part is None:
        return None
    return (
        f"{part} is not available in a ccwf job. Use receive() and send() of {package.client}, "
        "or guard this with try and except if the job can do without it."
    )


def provided_packages() -> list[ProvidedPackage]:
    own = ProvidedPackage(name="ccwf.client", client="ccwf.client", modules=_client_modules, usual_names={})
    return [own, *filter(None, (integration.provided_package for integration in integrations()))]


def _package_of(name: str) -> ProvidedPackage | None:
    return next((package for package in provided_packages() if f"{name}.".startswith(f"{package.name}.")), None)


def usual_names(package: ProvidedPackage) -> dict[str, list[str]]:
    """The package's modules that are taken on trust, each with the dotted names within it that are too."""
    by_module = {
        package.client: _USUAL_IN_CLIENT.split(),
        f"{package.client}.tracking": _USUAL_IN_TRACKING,
        **package.usual_names,
    }
    return {module: [f"{module}.{name}" for name in names] for module, names in by_module.items()}


def missing_part(package: ProvidedPackage, name: str, module: str) -> str | None:
    """The dotted `name` up to its first part that a script would not find, or None if it would find them all."""
    modules = package.modules()
    path, *rest = name.split(".")
    found = modules[path]
    for part in rest:
        path = f"{path}.{part}"
        if path in modules:
            found = modules[path]
        elif len(path) <= len(module):
            return path
        elif not isinstance(found, ModuleType | SimpleNamespace | type) or part in ("__file__", "__name__"):
            return None  # only the attributes of modules and classes are known beforehand
        elif part in (*dir(found), *getattr(found, "__all__", ())):
            found = getattr(found, "__dict__", {}).get(part)
        else:
            return path
    return None


def _client_modules() -> dict[str, object]:
    from .. import client

    inner = {f"ccwf.client.{found.name}": getattr(client, found.name, None) for found in iter_modules(client.__path__)}
    return {"ccwf": SimpleNamespace(), "ccwf.client": client, **inner}


def _sure_to_run(tree: ast.Module) -> set[ast.AST]:
    """The nodes that stand under no condition, at the file's top level or in its functions that those call."""
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    reached: set[ast.AST] = set()
    waiting: list[ast.AST] = [tree]
    while waiting:
        reached.add(node := waiting.pop())
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                waiting += node.decorator_list
            case ast.If() if "__name__" in _names(node.test):
                waiting += node.body
            case ast.If() | ast.IfExp():
                waiting.append(node.test)
            case ast.BoolOp():
                waiting.append(node.values[0])
            case ast.Try() if any(map(_fails_to_import, node.body)):
                handlers = [handler for handler in node.handlers if _catches(handler, _IMPORT_ERRORS)]
                waiting += [*node.body, *(handlers[0].body if handlers else ()), *node.finalbody]
            case ast.Lambda() | ast.ExceptHandler() | ast.match_case():
                pass
            case ast.Call(ast.Name(name)) if name in functions:
                waiting += [*ast.iter_child_nodes(node), *functions.pop(name).body]
            case _:
                waiting += ast.iter_child_nodes(node)
    return reached


def _fails_to_import(node: ast.stmt) -> bool:
    """Whether the statement imports a name that a provided package lacks."""
    if not isinstance(node, _Import) or (isinstance(node, ast.ImportFrom) and node.level):
        return False
    return any(_fault_of(name.removesuffix(".*"), module) for name, module in _imported(node))


def _imported(node: _Import) -> list[tuple[str, str]]:
    """The whole name of each thing that an import asks for, and the module that it names."""
    if isinstance(node, ast.ImportFrom):
        return [(f"{node.module or ''}.{alias.name}".lstrip("."), node.module or "") for alias in node.names]
    return [(alias.name, alias.name) for alias in node.names]


def _assigned(tree: ast.Module) -> Iterator[str]:
    """The names that are assigned anywhere in the file, or are parameters."""
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                yield name


def _dotted(node: ast.AST) -> list[str]:
    """The names of `a.b.c` where it is read. For anything else, the first is empty."""
    names: list[str] = []
    while isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
        names.insert(0, node.attr)
        node = node.value
    return [node.id if isinstance(node, ast.Name) else "", *names]


def _unguarded(tree: ast.Module, errors: set[str], main: bool, within: type[ast.AST]) -> Iterator[ast.AST]:
    """The nodes of the type `within` at which one of `errors` would end the script, in their order."""
    waiting: list[ast.AST] = [tree]
    while waiting:
        yield (node := waiting.pop())
        inner: Iterable[ast.AST] = ast.iter_child_nodes(node)
        match node:
            case ast.Try() if any(_survives(handler, errors) for handler in node.handlers):
                inner = [*node.handlers, *node.finalbody]
            case ast.With() if any(_suppresses(item.context_expr, errors) for item in node.items):
                inner = ()
            case ast.If() | ast.IfExp() if _is_guard(node.test, main):
                inner = node.orelse if isinstance(node.orelse, list) and "hasattr" not in _names(node.test) else ()
        annotations = getattr(node, "annotation", None), getattr(node, "returns", None)  # they may never be evaluated
        entered = (within, ast.ExceptHandler, ast.match_case)
        waiting += reversed([child for child in inner if isinstance(child, entered) and child not in annotations])


def _survives(handler: ast.ExceptHandler, errors: set[str]) -> bool:
    """Whether the script goes on after the handler has been given one of `errors`."""
    match handler.body[-1]:
        case ast.Raise() | ast.Expr(ast.Call(ast.Name("exit") | ast.Attribute(ast.Name("sys"), "exit"))):
            return False
    return _catches(handler, errors)


def _catches(handler: ast.ExceptHandler, errors: set[str]) -> bool:
    return handler.type is None or not errors.isdisjoint(_names(handler.type))


def _suppresses(manager: ast.expr, errors: set[str]) -> bool:
    names = _names(manager)
    return "suppress" in names and not errors.isdisjoint(names)


def _is_guard(test: ast.expr, main: bool) -> bool:
    """Whether the condition keeps its block from running here, or asks first whether a name exists."""
    names = _names(test)
    return "TYPE_CHECKING" in names or "hasattr" in names or ("__name__" in names and not main)


def _names(expression: ast.expr) -> set[str]:
    return {getattr(node, "id", None) or getattr(node, "attr", "") for node in ast.walk(expression)}
