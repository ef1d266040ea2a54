"""One run of a script: it turns tasks into `FLModel`s, and `FLModel`s into answers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Self

from ..errors import Error, listing, shareable
from ..tables.shapes import TableShape
from ..tensors.arrays import as_array
from ..tensors.entries import named_values
from ..tensors.extra_state import is_extra_state
from ..tensors.packed import Weights, to_torch
from ..workflow.metrics import as_number, as_step, flatten
from ..workflow.pooling.parts import separated
from ..workflow.value_codec import NO_STATE, freeze, thaw
from . import first_values, layer_lists
from .messages import ExecutorLink, ScriptAnswer, ScriptTask, Setting
from .model import FLModel, MetaKey, ModelName, ParamsType

_NEEDS_FIRST_VALUES = (
    "the script reads tensors that it leaves out of its updates by name, or loads the model strictly, and so gets "
    "their first values in each task. To go on training them, load only what params has, as with strict=False"
)
_KNOWN_META = {value for name, value in vars(MetaKey).items() if name.isupper()}


class ScriptSession:
    """One run of a script as the script sees it: its current task, the model that it received, and its state.

    Only rank 0 `leads`. The other ranks get their work from it, and from the job only whether there is more to do, and
    the state to start from.
    """

    def __init__(self, setting: Setting, link: ExecutorLink, *, leads: bool = True) -> None:
        self.setting = setting
        self.leads = leads
        self.is_answered = False
        """True from an answer until the script learns that another task is due."""
        self.on_task: dict[str, Callable[[], None]] = {}
        """What patched trainers have called whenever the script learns that a task is due, by their own names."""
        self.before_saving: dict[str, Callable[[], None]] = {}
        """Likewise, what is called once the script is through with a task, right before its state is saved."""
        self.takes_whole_models = False
        """Set by a patched trainer that tells frozen tensors from personal ones itself: nothing is then held back."""
        self.turn = 0
        """How often the script has called `is_running`."""
        self._link = link
        self._task: ScriptTask | None = None
        self._received: FLModel | None = None
        self._names: list[str] = []  # of the tensors that it last received
        self._stopped = False
        self._state: dict[str, Any] | None = None  # None until the script first uses it
        self._state_is_due = False  # True from an answer until the script has handed over its state
        self._warned: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._stopped = True

    def become_follower(self) -> None:
        """Stop leading, in a process that was started as rank 0 and that its trainer knows to be another."""
        self.leads = False

    def is_running(self) -> bool:
        """Wait until a task is due or the job ends. At another rank, wait for the same call at rank 0."""
        self.turn += 1
        if self.leads:
            running = self.wait()
            self._link.tell_ranks(running)
            return running
        running = not self._stopped and self._link.ask_rank_zero(self.turn)
        if running:
            _call_all(self.on_task)
        return running

    def release_other_ranks(self) -> None:
        """As rank 0 ends, end the loops of the others. A helper process that never had a task has no say in that."""
        if self.leads and self._task is not None:
            with suppress(Error):  # the job is gone, and so will they be
                self._link.tell_ranks(False)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until a task is due. False if the job ends or `timeout` passes first."""
        if not self.leads or self._stopped:
            return False
        if self._received is not None:
            return True
        self.save_state()
        task = self._link.wait(timeout)
        if task is None:
            return False
        self._task = task
        self.is_answered = False
        _call_all(self.on_task)
        return True

    def task(self) -> ScriptTask:
        """The latest task, answered or not."""
        self._rank_zero("ask about the task")
        if self._task is None:
            self.wait()
        if self._task is None:
            raise Error("there is no task, as the job is over. Ask is_running() first")
        return self._task

    def receive(self, timeout: float | None) -> FLModel | None:
        if not self.wait(timeout):
            return None
        if self._received is None:
            task = self.task()
            weights = self._link.take()
            meta: dict[str, Any] = {MetaKey.SITE_NAME: self.setting.site, MetaKey.JOB_ID: self.setting.job_id}
            meta |= {MetaKey.CURRENT_ROUND: task.round, MetaKey.TOTAL_ROUNDS: task.total_rounds}
            meta |= {MetaKey.WORKFLOW: task.workflow, MetaKey.JOB_PARAMS: task.params}
            if task.kind == "train":
                meta |= self.setting.train_meta
            if task.kind == "submit_model":
                meta[MetaKey.SUBMIT_MODEL_NAME] = ModelName.BEST_MODEL
            params = self._params(task, weights) if weights else None
            if params and self.setting.layer_separator:
                params = layer_lists.by_layer(params, self.setting.layer_separator)
            self._received = FLModel(params=params, current_round=task.round, total_rounds=task.total_rounds, meta=meta)
        return self._received

    def send(self, model: FLModel, clear: bool) -> None:
        if not self.leads:
            return
        if not isinstance(model, FLModel):
            raise Error(f"send() takes an FLModel, not {type(model).__name__}")
        if self._received is None:
            raise Error("send() has no task to answer. Call receive() before each send()")
        task = self.task()
        params = model.params
        if isinstance(params, Mapping) and self.setting.layer_separator:
            params = layer_lists.by_tensor(params, self.setting.layer_separator)
        weights = {} if task.kind == "evaluate" else _weights(params, task, self._names)
        del params  # for `clear`, below
        given = model.metrics or model.meta.get(MetaKey.INITIAL_METRICS) or {}
        metrics, pooled = separated(self._numbers(given, "metric"))
        answer = ScriptAnswer(
            steps=_steps(model.meta),
            metrics=metrics,
            pooled=pooled,
            difference=model.params_type == ParamsType.DIFF,
            uses_state=self._state is not None,
            takes_whole_models=self.takes_whole_models,
        )
        if answer.difference and task.kind == "submit_model":
            raise Error(f"the answer to {task.name} must be a whole model, not ParamsType.DIFF")
        for message in _unused_parts(model, self._received, task, self.setting):
            self.warn(message)
        if clear:  # a script's variables would otherwise keep two models alive until the next one has arrived
            model.params = self._received.params = None
        self._received = None
        first_values.forget()
        self._state_is_due = self.is_answered = True
        if not self.setting.launch_once:
            self.stop()
        self._link.answer(answer, weights)

    def log(self, values: Mapping[str, Any], step: object = None) -> None:
        link = self._rank_zero("log")
        whole_step = as_step(step)
        if step is not None and whole_step is None:
            self.warn("a step that is not a whole number is not recorded with its value")
        if numbers := self._numbers(values, "logged value"):
            link.log({name: float(number) for name, number in numbers.items()}, whole_step)

    def warn(self, message: str) -> None:
        if self.leads and message not in self._warned:
            self._warned.add(message)
            self._link.warn(message.encode(errors="replace").decode())

    def compare_table(self, shape: TableShape) -> None:
        if self.leads:
            self._link.compare_table(shape)

    def state(self) -> dict[str, Any]:
        """The script's state. Ranks other than 0 get a copy to start from, which is never saved."""
        if self._state is None and self._task is None:
            self.wait()  # the executor knows which state to give only once a task is due
        if self._state is None:  # unless one of `on_task` has just read it
            self._state = thaw(self._link.load_state())
        return self._state

    def save_state(self) -> None:
        """Hand over the state once the script is through with a task, so that what it set after `send` counts."""
        if self._state is not None and self._state_is_due:
            _call_all(self.before_saving)
            self._link.save_state(freeze(self._state, "ccwf.client.state") if self._state else NO_STATE)
        self._state_is_due = False

    def _params(self, task: ScriptTask, weights: Weights) -> dict[str, Any]:
        """The weights as the script gets them. Tensors of which it has its own values are held back."""
        params: dict[str, Any] = to_torch(weights) if self.setting.torch else weights
        has_its_own = (bool(self._names) or task.restores_itself) and not self.takes_whole_models
        held_back = {name: params.pop(name) for name in task.held_back if has_its_own and name in params}
        self._names = list(params)
        if not held_back or self.setting.withholds_left_out_tensors:
            return params
        return first_values.params_with(params, held_back, lambda: self.warn(_NEEDS_FIRST_VALUES))

    def _numbers(self, values: Mapping[str, Any], what: str) -> dict[str, float]:
        if not isinstance(values, Mapping):
            raise Error(f"metrics must be a dict from names to numbers, not {type(values).__name__}")
        numbers, faults = flatten({str(name): value for name, value in values.items()})
        for name, fault in faults.items():
            self.warn(f"the {what} {name[:80]!r} {fault}, and that is not recorded")
        return numbers

    def _rank_zero(self, action: str) -> ExecutorLink:
        if not self.leads:
            raise Error(f"only rank 0 can {action}")
        return self._link


def _call_all(callbacks: Mapping[str, Callable[[], None]]) -> None:
    for callback in list(callbacks.values()):
        callback()


def _steps(meta: Mapping[str, Any]) -> float | None:
    """The number of steps that an answer gives as its site's weight, or None if it gives none."""
    key = MetaKey.NUM_STEPS_CURRENT_ROUND
    if meta.get(key) is None:
        return None
    steps = as_number(meta[key])
    if steps is None or not 0 <= steps <= 2**53:
        rule = f"{key} must be a number of 0 or more"
        raise shareable(Error(f"{rule}, not {meta[key]!r}"), rule)
    return steps


def _unused_parts(model: FLModel, received: FLModel, task: ScriptTask, setting: Setting) -> Iterator[str]:
    """A warning for each part of an answer that goes nowhere."""
    if model.optimizer_params is not None:
        yield "optimizer_params are not sent or averaged. To keep them at the site, use ccwf.client.state"
    unread = model.meta.keys() - _KNOWN_META - setting.train_meta.keys()
    if keys := sorted(repr(key)[:80] if isinstance(key, str) else "a key" for key in unread):
        count = MetaKey.NUM_STEPS_CURRENT_ROUND
        yield f"nothing reads {listing(keys, 5)} in meta. A site's weight is {count}, and other numbers go in metrics"
    initial = model.meta.get(MetaKey.INITIAL_METRICS)
    if model.metrics and initial is not None and initial is not model.metrics:
        yield f"{MetaKey.INITIAL_METRICS} in meta is not recorded, since the FLModel has metrics too"
    if task.kind == "evaluate" and model.params is not None and model is not received:
        yield f"the params in the answer to {task.name} are not used. Does the script ask is_evaluate()?"
    if task.kind == "submit_model" and model.metrics:
        yield f"the metrics in the answer to {task.name} are not recorded"


def _weights(params: object, task: ScriptTask, names: list[str]) -> Weights:
    """`params` as arrays, without copying what is in the CPU's memory. A list takes the `names` that were received."""
    if isinstance(params, list | tuple):
        params = named_values(params, names or None)[0]
    if not isinstance(params, Mapping):
        raise Error(f"the answer to {task.name} needs params, a dict or a list of tensors, not {type(params).__name__}")
    return {name: value if is_extra_state(name, value) else as_array(name, value) for name, value in params.items()}
