"""The parts of NVFlare's Client API that `ccwf.client` does not have: its decorators, `get_config` and `clear`."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ....client import api
from ....client.model import FLModel, MetaKey
from ....errors import Error
from .constants import ConfigKey

_Function = Callable[..., Any]
# What `@evaluate` has returned during the current task to train, for `@train` to send.
_scores: dict[str, Any] = {}


def get_config(ctx: object = None) -> dict[str, Any]:
    """The site, the job, and under `TASK_EXCHANGE` the arguments of the executor."""
    setting = api.init().setting
    exchange = copy.deepcopy(setting.integration_details.get(ConfigKey.TASK_EXCHANGE, {}))
    return {MetaKey.SITE_NAME: setting.site, MetaKey.JOB_ID: setting.job_id, ConfigKey.TASK_EXCHANGE: exchange}


def clear(ctx: object = None) -> None:
    """Do nothing, since `send` has dropped the received model already."""


def train(_func: _Function | None = None, **ignored: object) -> _Function:
    """Decorate a function whose first argument is the received model, and whose `FLModel` is sent."""

    def send(update: object) -> None:
        if not isinstance(update, FLModel):
            raise Error(f"a function with @train must return an FLModel, not {type(update).__name__}")
        update.metrics = dict(_scores) or update.metrics
        _scores.clear()
        api.send(update)

    return _decorated(send, _func)


def evaluate(_func: _Function | None = None, **ignored: object) -> _Function:
    """Decorate a function that scores the received model. The scores answer `validate`, or go with the next update."""

    def send(scores: object) -> None:
        if scores is None:
            raise Error("a function with @evaluate must return its metrics, not None")
        _scores.clear()
        if api.is_train():
            _scores.update(named_metrics(scores))
        else:
            api.send(FLModel(metrics=named_metrics(scores)))

    return _decorated(send, _func)


def named_metrics(scores: object) -> dict[str, Any]:
    """NVFlare's selector takes a bare number for its key metric, so that is the name which one gets."""
    if isinstance(scores, Mapping):
        return dict(scores)
    return {api.init().setting.integration_details.get("key_metric", "val_accuracy"): scores}


def _decorated(send: Callable[[object], None], function: _Function | None) -> _Function:
    """`function` between `receive` and `send`. Without one, a decorator, for the spelling with parentheses."""
    if function is None:
        return functools.partial(_decorated, send)

    @functools.wraps(function)
    def wrapper(*positional: object, **named: object) -> Any:
        first = next(iter(inspect.signature(function).parameters), None)
        if first is None:
            raise Error(f"{function.__name__} needs a first parameter, which is given the received model")
        if len(positional) > 1:
            api.init().warn(f"as in NVFlare, {function.__name__} is given no positional argument. Pass them by name")
        returned = function(**named | {first: api.receive()})
        send(returned)
        return returned

    return wrapper
