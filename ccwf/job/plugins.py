"""The classes that a job names: installed ones by entry point, and its own by import."""

import importlib
import inspect
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from importlib.metadata import EntryPoint, distribution, distributions
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from ..config.tree import Node
from ..errors import Error, suggest
from ..workflow.client_controller import ClientSideController
from ..workflow.server_controller import ServerSideController
from ..workflow.source_scan import defined_names

_HOOKS = ("run", "answer", "configure")
_PACKAGE_RECORDS = (".dist-info", ".egg-info")
_ENTRY_POINTS = "entry_points.txt"
_LINK_CHECK = "ccwf.job.links:CheckLinks"  # a built-in workflow that has no short name
_IMPORTING = threading.RLock()


class Plugins(NamedTuple):
    """The workflows and executors that installed packages offer, the built-in ones among them, by name."""

    workflows: dict[str, EntryPoint]
    executors: dict[str, EntryPoint]


def installed_plugins(folder: Path) -> Plugins:
    """The plugins as a job process sees them, whose import path begins with the job's `folder`.

    Of two with one name, the first on that path counts. This reads every installed package's metadata, so call it once.
    """
    groups: dict[str, dict[str, EntryPoint]] = {"ccwf.workflows": {}, "ccwf.executors": {}}
    for package in distributions(path=[str(folder), *sys.path]):
        for point in package.entry_points:
            if point.group in groups:
                groups[point.group].setdefault(point.name, point)
    return Plugins(workflows=groups["ccwf.workflows"], executors=groups["ccwf.executors"])


def entry_point_files(folder: Path) -> dict[str, bytes]:
    """The files of a job's folder that `plugins_among` looks at."""
    paths = [entry / _ENTRY_POINTS for entry in folder.iterdir() if entry.name.lower().endswith(_PACKAGE_RECORDS)]
    return {f"{path.parent.name}/{path.name}": path.read_bytes() for path in sorted(paths) if path.is_file()}


def plugins_among(files: Mapping[str, bytes | memoryview]) -> Iterator[str]:
    """Describe each package's record among a job's files that may offer a workflow or an executor, under any name."""
    for name, contents in files.items():
        record, _, file = name.partition("/")
        if record.lower().endswith(_PACKAGE_RECORDS) and file.lower() == _ENTRY_POINTS and b"ccwf" in bytes(contents):
            yield f"the plugins of {record!r:.100}"


def classes_named_by(workflow: Mapping[str, Node]) -> Iterator[str]:
    """Describe the workflow and the strategy of one entry of `workflows`, unless ccwf itself has them.

    An installed one counts too. The submitter may name any module, and some run what they find around them.
    """
    built_in = distribution("ccwf").entry_points.select(group="ccwf.workflows").names
    if "use" in workflow and workflow["use"].value not in (*built_in, _LINK_CHECK):
        yield f"the workflow {workflow['use'].value!r:.100}"
    strategy = workflow.get("strategy")
    if strategy is not None and isinstance(strategy.value, dict):
        strategy = strategy.value.get("use")
    if strategy is not None and (not isinstance(strategy.value, str) or ":" in strategy.value):
        yield f"the strategy {strategy.value!r:.100}"


def workflow_class(use: str, folder: Path, installed: Mapping[str, EntryPoint]) -> type[ServerSideController]:
    """The class that `use:` names. Call this within `importable(folder)`. The import may raise anything."""
    module, colon, name = use.partition(":")
    if colon:
        defined_names(folder, module)  # which raises a better error for a missing or broken module
        loaded = importlib.import_module(module)
        if not hasattr(loaded, name):
            raise Error(f"the module {module!r} has no class {name!r}.{suggest(name, vars(loaded))}")
        found = getattr(loaded, name)
    elif use in installed:
        found = installed[use].load()
    else:
        hint = suggest(use, installed) or f" Name one of {', '.join(sorted(installed))}, or your own as module:Class."
        raise Error(f"there is no workflow {use!r}.{hint}")
    return check_workflow_class(found, use)


def check_workflow_class(found: object, use: str) -> type[ServerSideController]:
    """Return `found`, or raise an Error if it is no workflow or its `client` could not run."""
    if not (isinstance(found, type) and issubclass(found, ServerSideController)):
        raise Error(f"{use} is not a subclass of ccwf.ServerSideController.")
    client = found.client
    if client is not None and not (isinstance(client, type) and issubclass(client, ClientSideController)):
        raise Error(f"the `client` of {use} must be a subclass of ccwf.ClientSideController, not {client!r}.")
    if client is not None and not inspect.iscoroutinefunction(client.run):
        raise Error(f"{client.__name__}.run must be written as 'async def run(self)'.")
    if client is not None and all(getattr(client, hook) is getattr(ClientSideController, hook) for hook in _HOOKS):
        raise Error(f"{client.__name__} does nothing. Give it an 'async def run(self)'.")
    return found


@contextmanager
def importable(folder: Path, *, afresh: bool = False) -> Iterator[None]:
    """Let the folder's modules be imported and then forget them, as the next folder may use the same names.

    Libraries that they import stay loaded, since NumPy and its like cannot be loaded twice. With `afresh`, this holds
    also where the folder is first on the import path already, as pytest puts the folder of a test.
    """
    if not afresh and sys.path and sys.path[0] and Path(sys.path[0]).resolve() == folder:
        yield  # a job process, which goes on to use these modules
        return
    with _IMPORTING, redirect_stdout(sys.stderr):  # a stray print must not spoil a command's output
        path = list(sys.path)
        no_bytecode = sys.dont_write_bytecode
        hidden = unload_modules(folder)
        sys.path.insert(0, str(folder))
        sys.dont_write_bytecode = True
        importlib.invalidate_caches()
        try:
            yield
        finally:
            unload_modules(folder)
            sys.modules.update(hidden)
            sys.path[:] = path
            sys.dont_write_bytecode = no_bytecode


def unload_modules(folder: Path) -> dict[str, ModuleType]:
    """Take out of `sys.modules` all that has the name of one of the folder's modules or packages."""
    names = {path.stem for path in folder.glob("*.py")} | {path.parent.name for path in folder.glob("*/__init__.py")}
    # A directory with no __init__.py yields to an installed package of its name.
    names |= {path.name for path in folder.glob("*/") if not getattr(sys.modules.get(path.name), "__file__", None)}
    names -= {*sys.stdlib_module_names, "ccwf", "__main__"}
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}
