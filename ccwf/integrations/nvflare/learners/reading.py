"""From a `ModelLearnerExecutor` and the components that its learner may ask for, to a `Trainer`."""

from pathlib import Path

from ..components import Component, Config, class_of
from ..executor import Trainer
from ..initial_model import read_class

# ccwf's writer for each component through which a learner logs numbers.
_WRITERS = {
    "AnalyticsSender": "SummaryWriter",
    "TBWriter": "SummaryWriter",
    "MLflowWriter": "MLflowWriter",
    "WandBWriter": "WandBWriter",
}


def read_learner(executor: Component, config: Config, folder: Path, tensors: str) -> Trainer | None:
    """The trainer that runs the executor's learner, or None after a fault. `tensors` is what its `params` hold."""
    id = executor.values["learner_id"]
    if id not in config.nodes:
        hint = config.hints.suggest(id, config.nodes)
        config.fault(executor.at("learner_id"), f"learner_id is {id!r}, and no component has that id.{hint}")
        return None
    module = class_of(config.nodes[id]).rpartition(".")[0].removeprefix("custom.")
    stem = module.replace(".", "/")
    custom = folder / config.app / "custom"
    file = next((name for name in (f"{stem}.py", f"{stem}/__init__.py") if module and (custom / name).is_file()), None)
    if file is None:
        problem = f"the learner {class_of(config.nodes[id])} is not a class of a module in {config.app}/custom"
        config.fault(config.nodes[id], f"{problem}. If only the sites have its library, import the class in one.")
        return None
    own = [other for other in config.nodes if other not in config.components]
    classes = {other: read_class(folder, config, config.nodes[other]) for other in own}
    writers = {other: _WRITERS[found.name] for other, found in config.components.items() if found.name in _WRITERS}
    learner = {"learner_id": id, "classes": classes, "writers": writers}
    return Trainer("learner", [file], {"tensors": tensors}, learner=learner)
