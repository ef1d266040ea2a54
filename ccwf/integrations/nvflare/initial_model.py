"""From a workflow's persistor, or FedAvg's own `model`, to the `Persistor` that a site starts from and saves with."""

import os
from pathlib import Path, PurePosixPath
from typing import Any

from ...config.tree import Node
from ...config.typed_values import INVALID, read
from ...errors import ConfigError, Error, suggest
from ...job.imports import check_imports
from ...workflow.source_scan import defined_names
from .components import Component, Config, class_of, entries, is_empty
from .keras_persistor import WEIGHTS_SUFFIX, KerasPersistor
from .persistors import Persistor, is_class
from .syntax.files import read_file

_LAST_FILE = ("global_model_file_name", "last_global_model_file_name", "model_name", "save_filename")
_STORED_FILE = ("initial_model_file_name", "model_file_name", "model_name")
# Only the starting site needs a library's model. Any other module that is not here is taken for a missing file.
_LIBRARIES = """torch torchvision torchaudio torch_geometric monai timm transformers diffusers peft lightning
    pytorch_lightning segmentation_models_pytorch dynamic_network_architectures nnunetv2 torchxrayvision ultralytics"""
_ENVIRONMENT_FILE = "environment.json"


def read_persistor(folder: Path, config: Config, component: Component | None, owner: Component) -> Persistor:
    """The persistor of `owner`, a workflow's half that names `component`. A `model` of its own wins, as in NVFlare."""
    if component is not None and component.name == "TFModelPersistor":
        return _keras_persistor(folder, config, component, owner)
    values = (component or owner).values
    last = Path(_last_file(component or owner)).name
    names = last, Path(values.get("best_global_model_file_name", f"best_{last}")).name
    if "model" in owner.given:
        return Persistor(config.app, True, *names, read_model(folder, config, owner.given["model"]))
    assert component is not None
    torch = component.name.startswith("PT")
    checkpoint = _checkpoint(folder, config, component, torch)
    model = values.get("model")
    if torch and "model" in component.given:
        model = read_model(folder, config, component.given["model"])
    elif torch and not checkpoint:
        config.fault(component.node, f"{component.name} needs a model or a source_ckpt_file_full_name.")
    elif not torch and not checkpoint:
        _refuse_stored_model(config, component)
    return Persistor(config.app, torch, *names, model, checkpoint)


def _keras_persistor(folder: Path, config: Config, component: Component, owner: Component) -> KerasPersistor:
    model = None
    if "model" in owner.given:
        config.fault(owner.given["model"], f"give the model to {component.name}, and not to {owner.name}.")
    elif "model" in component.given:
        model = read_model(folder, config, component.given["model"])
    else:
        config.fault(component.node, f"{component.name} needs a model, also to load a checkpoint's weights into.")
    last = Path(component.values["save_name"]).name.removesuffix(WEIGHTS_SUFFIX) + WEIGHTS_SUFFIX
    checkpoint = _checkpoint(folder, config, component, torch=False)
    return KerasPersistor(config.app, False, last, f"best_{last}", model, checkpoint, folder=folder)


def reloads_what_it_saved(component: Component) -> bool:
    """Whether NVFlare's persistor gives a later workflow the model that it saved. Most give the initial one again."""
    values = component.values
    if component.name.startswith("PT") or values["source_ckpt_file_full_name"]:
        return False
    return component.name == "TFModelPersistor" or _stored_file(component) == _last_file(component)


def _last_file(component: Component) -> str:
    return str(next(component.values[key] for key in _LAST_FILE if key in component.values))


def _stored_file(component: Component) -> str:
    return next(filter(None, (component.values.get(key) for key in _STORED_FILE)), "")


def _refuse_stored_model(config: Config, component: Component) -> None:
    """Object to a `model_dir` outside NVFlare's new run directory: a NumPy persistor would start from a file there."""
    path = PurePosixPath(component.values["model_dir"], _stored_file(component))
    if path.is_absolute() or ".." in path.parts or str(path).startswith("app_"):
        advice = "To start from that file, name it in source_ckpt_file_full_name. Leave model_dir out."
        config.doubt(component.at("model_dir"), f"NVFlare would start from {str(path)!r} if it exists. {advice}")


def _checkpoint(folder: Path, config: Config, component: Component, torch: bool) -> str:
    """The file to start from, relative to the app's custom/ unless only a site has it. Empty if none is named."""
    place = component.at("source_ckpt_file_full_name")
    name: str = component.values["source_ckpt_file_full_name"]
    name = name.replace("{JOB_CUSTOM_DIR}/", "").replace("{JOB_CONFIG_DIR}/", "../config/")
    if not name and torch and (preloaded := _preloaded(folder, config)):
        place = preloaded
        name = str(PurePosixPath("..", str(preloaded.value)))  # it is relative to the app
    if not name:
        return ""
    if name.startswith("/") or "{" in name:
        config.findings.note(
            place, f"the starting site must have the model file {name!r}. That cannot be checked here."
        )
        return name
    shown = os.path.normpath(f"{config.app}/custom/{name}")
    if shown.startswith("..") or not os.path.isfile(folder / shown):  # noqa: PTH113
        files = (path.relative_to(folder).as_posix() for path in (folder / config.app).rglob("*"))
        config.doubt(place, f"the job folder has no model file {shown!r}.{suggest(shown, files)}")
    else:
        advice = "To keep it from the server, give an absolute path at the starting site."
        config.findings.note(place, f"the server can see the model file {shown!r}. {advice}")
    return name


def _preloaded(folder: Path, config: Config) -> Node | None:
    """A PyTorch persistor's second way to name a checkpoint: `APP_CKPT` in the app's environment file."""
    path = Path(config.root.source).with_name(_ENVIRONMENT_FILE)
    try:
        node = entries(read_file(path, folder, config.findings)).get("APP_CKPT") if path.exists() else None
    except ConfigError as error:
        config.findings.placed += error.faults
        return None
    return None if node is None or is_empty(node) or read(node, str, "APP_CKPT", config.findings) is INVALID else node


def read_model(folder: Path, config: Config, node: Node) -> Any:
    """The model's class and arguments as {path, args}, or None after a fault. `node` holds them, or their id."""
    found = config.nodes.get(node.value) if isinstance(node.value, str) else node
    path = class_of(found) if found else ""
    if not found or "." not in path or path.startswith("nvflare."):
        config.fault(node, 'model must be a class of the job, as in {"path": "net.Net"}, or the id of one.')
        return None
    return read_class(folder, config, found)


def read_class(folder: Path, config: Config, found: Node) -> dict[str, Any]:
    """A component that is a class of the job's own, as {path, args}. The class and its imports are checked."""
    for key in entries(found).keys() - {"id", "path", "class_path", "name", "args", "config_type"}:
        config.fault(entries(found)[key], f"a class has no key {key!r}. Its arguments go under 'args'.")
    arguments = entries(found).get("args", Node({}, ""))
    values = read(arguments, dict[str, Any] | None, "args", config.findings)
    model = {"path": class_of(found), "args": {} if values is INVALID else values or {}}
    _check_classes(folder, config, found, model)
    return model


def _check_classes(folder: Path, config: Config, place: Node, model: dict[str, Any]) -> None:
    """Check that the job defines the model's class, and each class among its arguments."""
    module, _, name = str(model.get("path") or model["class_path"]).rpartition(".")
    top = module.partition(".")[0]
    home = folder / config.app
    root = home if top == "custom" else home / "custom"
    try:
        if (names := defined_names(root, module)) is not None and name not in names:
            raise Error(f"the module {module!r} does not define {name!r}.{suggest(name, names)}")
    except Error as error:
        own = any(path.stem == top for path in root.glob("*"))
        if top in _LIBRARIES.split() and not own:
            config.findings.note(place, f"the starting site needs {top}, which is not installed here.")
        else:
            advice = "" if own else " If only the sites have that library, import the class in a module of custom/."
            config.doubt(place, f"{config.app}/custom: {error}{advice}")
    else:
        check_imports(config.findings, place, folder, home, modules=[module])
    for argument in (model.get("args") or {}).values():
        if is_class(argument):
            _check_classes(folder, config, place, argument)
