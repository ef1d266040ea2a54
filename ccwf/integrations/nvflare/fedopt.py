"""NVFlare's two kinds of FedOpt, a controller and a shareable generator, as the strategy `fedopt`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...config.tree import Node
from .apps import App
from .components import Component, Config
from .initial_model import read_model

_PARTS = {"optimizer": "optimizer_args", "schedule": "lr_scheduler_args"}
# Arguments that choose how PyTorch computes a step, and not what it computes.
_IDLE = ("foreach", "fused", "capturable", "differentiable", "verbose")
# Arguments that `fedopt` lacks, with the value at which they do nothing.
_NEUTRAL = {"maximize": False, "last_epoch": -1}


def optimizing(owner: Component, config: Config) -> Component | None:
    """The component that holds the optimizer of a workflow's half: that half, or its shareable generator, if either."""
    holder = config.referred(owner, "shareable generator") or owner
    return holder if "optimizer_args" in holder.values else None


def strategy_of(holder: Component, config: Config) -> Node:
    """The argument `strategy`. The strategy itself refuses an optimizer, a schedule or an argument that it lacks."""
    strategy: dict[str, Any] = {"use": "fedopt"}
    for ours, theirs in _PARTS.items():
        if not (setting := holder.values[theirs]):
            continue
        path = str(setting.get("path") or setting.get("class_path") or setting.get("name") or "")
        arguments = setting.get("args") or {}
        if not path or not isinstance(arguments, dict) or setting.keys() & {"lr", "use"} or "use" in arguments:
            example = '{"path": "torch.optim.SGD", "args": {"lr": 1.0}}'
            config.fault(holder.at(theirs), f"{theirs} must name a class and its arguments, as {example} does.")
            continue
        strategy[ours] = {"use": path.rpartition(".")[2] if path.startswith("torch.optim.") else path} | {
            name: value
            for name, value in arguments.items()
            if name not in _IDLE and (name not in _NEUTRAL or value != _NEUTRAL[name])
        }
    return _tree(strategy, holder.at("optimizer_args"))


def name_stepped_model(holder: Component, config: Config, app: App) -> None:
    """Give a persistor that starts from a checkpoint the optimizer's `source_model`, so that no buffer is stepped."""
    persistor = app.program.persistor
    if persistor and persistor.torch and persistor.checkpoint:
        model = read_model(app.folder, config, _source_model(holder))
        app.program.persistor = replace(persistor, stepped_model=model)


def fedopt_differences(holder: Component, workflow: Component, app: App) -> Iterator[tuple[Node, str]]:
    """Yield a note for each way in which NVFlare's optimizer would take other steps than ours."""
    if not _steps_the_initial_model(holder, app):
        other = "NVFlare steps source_model, which has other first weights unless it is built alike, from one seed"
        yield holder.at("source_model"), f"ccwf's optimizer steps the model that the sites trained. {other}."
    trainer = app.executors.get("train")
    if trainer and trainer.values.get("params_transfer_type") == "FULL" and not app.says("DIFF"):
        wrong = "NVFlare's needs differences, and params_transfer_type is FULL"
        yield trainer.at("params_transfer_type"), f"ccwf's optimizer steps by the change of the weights. {wrong}."
    if workflow.kind.use == "swarm":
        own = "In NVFlare each site that aggregates has its own, and its own copy of the model"
        yield holder.node, f"ccwf has one optimizer, whose state moves with the aggregator's role. {own}."


def _steps_the_initial_model(holder: Component, app: App) -> bool:
    """Whether NVFlare's optimizer and its persistor share one instance of the model, as they do if both name its id."""
    if app.persistor is None or app.program.persistor is None or app.program.persistor.checkpoint:
        return False
    source = _source_model(holder).value
    return isinstance(source, str) and "model" in app.persistor.given and app.persistor.given["model"].value == source


def _source_model(holder: Component) -> Node:
    """The class that NVFlare's optimizer steps, or the id of that component."""
    return holder.given.get("source_model") or _tree("model", holder.node)


def _tree(value: Any, place: Node) -> Node:
    """Plain values as nodes, all at one place."""
    if isinstance(value, dict):
        return Node({key: _tree(entry, place) for key, entry in value.items()}, place.source, place.line)
    if isinstance(value, list):
        return Node([_tree(item, place) for item in value], place.source, place.line)
    text = "null" if value is None else str(value)
    return Node(text, place.source, place.line, "str" if isinstance(value, str) else "")
