"""What a job's module defines, read without importing it, since an import may take seconds or need a GPU."""

import ast
import sys
import warnings
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from ..errors import Error, suggest

MODEL_FILES = (".safetensors", ".npz", ".pt", ".pth")


def imports_in(sources: Iterable[bytes], package: str) -> bool:
    """Whether any of the Python sources has an import statement for `package` or for a module of it."""
    mentioning = (source for source in sources if package.encode() in source)  # parsing is far slower than this
    return any(package in _imported_packages(source) for source in mentioning)


def _imported_packages(source: bytes) -> set[str]:
    """The top-level packages that a source imports anywhere. One that does not parse cannot run, and imports none."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python repeats them, with the file's name, if the file is run
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return set()
    modules: list[str] = []
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                modules += (alias.name for alias in aliases)
            case ast.ImportFrom(module=str(module), level=0):
                modules.append(module)
    return {module.partition(".")[0] for module in modules}


def defined_names(folder: Path, module: str) -> set[str] | None:
    """The module's top-level names, or None if only importing it would tell."""
    parts = module.split(".")
    if module.endswith(".py") and (folder / module).is_file():
        raise Error(f"name the module without '.py': {module.removesuffix('.py').replace('/', '.')!r}.")
    if not all(part.replace("-", "_").isidentifier() for part in parts):
        raise Error(f"{module!r} is not the name of a module.")
    stem = folder.joinpath(*parts)
    path = next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()), None)
    if path is None:
        if _is_installed(parts[0], folder):
            return None
        hint = suggest(module, (path.stem for path in folder.glob("*.py")))
        raise Error(f"the job folder has no {'/'.join(parts)}.py, and no such module is installed.{hint}")
    shown = path.relative_to(folder)
    if parts[0] in sys.stdlib_module_names or parts[0] == "ccwf":
        raise Error(f"{shown} would hide the module {parts[0]!r}, which Python needs. Rename it.")
    try:
        return _names(ast.parse(path.read_bytes(), str(shown)))
    except SyntaxError as error:
        raise Error(f"{shown}:{error.lineno or 1}: {error.msg}.") from None
    except (OSError, ValueError, RecursionError, MemoryError) as error:
        raise Error(f"cannot read {shown}: {error}.") from None


def _is_installed(package: str, folder: Path) -> bool:
    spec = find_spec(package)
    return spec is not None and not Path(spec.origin or folder).resolve().is_relative_to(folder.resolve())


def _names(tree: ast.Module) -> set[str] | None:
    """The names that a module binds outside functions and classes. None if `import *` or `__getattr__` adds more."""
    names: set[str] = set()
    nodes: list[ast.AST] = list(tree.body)
    for node in nodes:  # the list grows as the loop descends into statements such as `if` and `try`
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.alias(name=name, asname=asname):
                names.add(asname or name.partition(".")[0])
            case ast.Name(id=name, ctx=ast.Store()):
                names.add(name)
            case _:
                nodes.extend(ast.iter_child_nodes(node))
    return None if names & {"*", "__getattr__"} else names
