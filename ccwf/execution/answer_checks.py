"""The engine's checks of what an executor's process sends.

`UserCode` makes the same checks with better words, but it runs beside the job's code, which can go around it.
"""

from dataclasses import replace

from msgspec import structs

from ..codec import encode
from ..errors import ProtocolError
from ..protocol.events import Logged, Warned
from ..protocol.messages import FromCode, LogLine
from ..tables.shapes import TableShape
from ..tensors.entries import matcher
from ..tensors.frozen.selection import without
from ..tensors.frozen.split_model import SplitModel
from ..tensors.layout import Layout
from ..tensors.local_tensors import without_local_tensors
from ..tensors.packed import Packed
from ..workflow.metrics import MAX_METRICS, MAX_NAME
from ..workflow.pooling.histograms import Histogram
from ..workflow.pooling.parts import MAX_HISTOGRAM_BYTES
from ..workflow.records import Score
from ..workflow.value_codec import NO_STATE
from .calls import Call, Outcome, Task
from .disclosure import MAX_ERROR
from .loaded_job import LoadedJob

MAX_TEXT = MAX_ERROR + 500  # characters of an error or a warning, with the sentences that `Disclosure` adds
MAX_NOTE = 2**20  # bytes of a log entry, or of a table's description
MAX_NOTES_OF_A_CALL = 1000  # warnings and descriptions of tables; the daemon would queue more without end


class AnswerChecks:
    """What one executor's process may send. Texts are cut short, and all else that is unfit is a ProtocolError.

    The numbers and texts themselves cannot be checked: they are whatever the job's code says.
    """

    def __init__(self, job: LoadedJob, site: str, *, share_logs: bool, confined: bool) -> None:
        self._site = site
        self._workflows = {workflow.name for workflow in job.workflows}
        self._is_local = matcher(job.local)
        self._share_logs = share_logs
        self._confined = confined
        self._notes_of_this_call = 0

    def note(self, note: FromCode | LogLine) -> FromCode | LogLine | None:
        """The note as it may be passed on, or None if it is one too many."""
        if isinstance(note, LogLine):
            entry = note if len(encode(note)) <= MAX_NOTE else LogLine(note.level, note.event[: MAX_NOTE // 4])
            # The job's code can word an entry as the engine does, so the log says where this one came from.
            return structs.replace(entry, fields={**entry.fields, "source": "executor"})
        _require(note.site in (self._site, None), "a note in another site's name")
        if isinstance(note, TableShape):
            _require(len(encode(note)) <= MAX_NOTE, "too large a description of a table")
            note = note if self._share_logs else structs.replace(note, names=())
        else:
            _require(note.workflow in self._workflows, "a note on a workflow that the job does not have")
        if isinstance(note, Logged):
            _require(max(len(note.name), len(note._task)) <= MAX_NAME, "a logged value with too long a name")
            return note
        if isinstance(note, Warned):
            note = structs.replace(note, message=note.message[:MAX_TEXT])
        self._notes_of_this_call += 1
        return note if self._notes_of_this_call <= MAX_NOTES_OF_A_CALL else None

    def outcome(self, call: Call, outcome: Outcome) -> Outcome:
        """The outcome as the engine may use it."""
        self._notes_of_this_call = 0
        if outcome.error is not None:
            return Outcome(error=outcome.error[:MAX_TEXT], by_disk=outcome.by_disk)
        state, _ = without_local_tensors(outcome.state)
        _require(outcome.state.version == NO_STATE.version and len(state.models) <= 1, "a malformed ctx.state")
        model = outcome.model
        _require((outcome.value is not None) == (call.task is Task.CALL), "a value that does not fit its task")
        returned = (model, *(outcome.value.bulk if outcome.value else ()))
        # Only the engine names a frozen part, since every later model with that digest would get its bytes.
        _require(not any(isinstance(sent, SplitModel) for sent in (*returned, *outcome.state.models)), "a frozen part")
        if call.task in (Task.MODEL, Task.SUBMIT_MODEL):
            _require(model is not None, "no model")
            _require(model is None or not any(map(self._is_local, model.layout.by_name)), "a local tensor")
        elif model is not None:
            fits = call.task is Task.TRAIN and call.model and _is_update(model.layout, call.model.layout, outcome.score)
            _require(bool(fits), "a model that does not fit its task")
        for in_value in outcome.value.models if outcome.value else ():
            _require(not any(map(self._is_local, in_value.layout.by_name)), "a local tensor")
        for sent in returned:
            if self._confined and isinstance(sent, Packed):
                sent.finite = False  # so that the values are checked here before they are committed
        return outcome._replace(score=_checked_score(call, outcome.score))


def _is_update(update: Layout, given: Layout, score: Score) -> bool:
    """Whether `update` has the tensors of the model that was given, but for some that its score says are left out."""
    missing = {name for name in score.omitted if name in given.offsets and name not in update.offsets}
    return not (without(given, missing) if missing else given).difference(update)


def _checked_score(call: Call, score: Score) -> Score:
    _require(len(score.metrics) <= MAX_METRICS, "too many metrics")
    _require(all(len(name) <= MAX_NAME for name in score.metrics), "a metric with too long a name")
    _check_parts(score)
    _require(score.seconds.keys() <= {Task.TRAIN.value}, "a time that is not that of training")
    tensors = call.model.layout.offsets if call.model else {}
    are_tensors = len(score.omitted) <= len(tensors) and all(name in tensors for name in score.omitted)
    _require(are_tensors, "names of tensors that the model does not have")
    return score if score.refused is None else replace(score, refused=score.refused[:MAX_TEXT])


def _check_parts(score: Score) -> None:
    parts = score.pooled.values()
    _require(score.pooled.keys() <= score.metrics.keys(), "a part of a metric that it does not report")
    _require(sum(len(part.histogram) for part in parts) <= MAX_HISTOGRAM_BYTES, "too large histograms")
    for part in parts:
        _require(part.ticket is None and part.overall is None, "a metric that claims to be pooled already")
        _require((part.kind == "auc") == bool(part.histogram), "a metric whose histogram does not fit its kind")
        if part.histogram:
            cases = sum(Histogram.from_bytes(part.histogram).class_sizes())
            _require(cases == part.count, "an AUC whose count is not that of its histogram")


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ProtocolError(f"the executor's process sent {otherwise}")
