"""The count and the metrics in a reply, found under the names that Flower's strategies use."""

from collections.abc import Iterator

from flwr.app import MetricRecord, RecordDict

from ....workflow.metrics import MAX_METRICS, MAX_NAME

_COUNTS = ("num-examples", "num_examples")
_LEGACY_METRICS = ("fitres.metrics", "evaluateres.metrics")  # the config records that hold a NumPyClient's metrics


def examples_in(content: RecordDict) -> int | None:
    """The smallest count of examples that the reply gives, if it gives one."""
    counts = [value for name, value in _numbers_in(content) if name in _COUNTS and 0 <= value < 2**53]
    return int(min(counts)) if counts else None


def metrics_in(content: RecordDict) -> dict[str, float]:
    """The reply's single numbers. A list may be a whole histogram or curve, and so is for the ServerApp alone."""
    numbers = _numbers_in(content)
    metrics = [(name, float(value)) for name, value in numbers if name not in _COUNTS and len(name) <= MAX_NAME]
    return dict(metrics[:MAX_METRICS])


def _numbers_in(content: RecordDict) -> Iterator[tuple[str, float]]:
    for key, record in content.items():
        for name, value in record.items() if isinstance(record, MetricRecord) or key in _LEGACY_METRICS else ():
            if isinstance(value, int | float):
                yield name, value
