"""A `Reading` in Prometheus's text format.

docs/how-to/operating.md lists the metrics, whose names users' alerts rely on.
"""

from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ..version import __version__
from .readings import Reading

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_DAY = 86400
_OF_A_JOB = ("job_id", "job_name")  # Prometheus has a label `job` of its own


def as_metrics(reading: Reading) -> bytes:
    registry = CollectorRegistry()
    registry.register(_ReadingCollector(reading))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


class _ReadingCollector(Collector):
    """The metrics of one reading."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading

    def collect(self) -> Iterator[Metric]:
        reading = self._reading
        yield _gauge(
            "info",
            "Always 1. Its labels say which daemon this is.",
            ("project", "kind", "name", "version"),
            [((reading.project, reading.kind, reading.name, __version__), 1)],
        )
        yield from _connections(reading)
        yield from _jobs(reading)
        yield CounterMetricFamily("ccwf_sent_bytes", "Bytes sent to other participants.", reading.sent)
        yield CounterMetricFamily("ccwf_received_bytes", "Bytes received from other participants.", reading.received)
        if (disk := reading.disk).total:  # some file systems do not know their size
            yield GaugeMetricFamily("ccwf_disk_free_bytes", "Free bytes where the daemon keeps its jobs.", disk.free)
            yield GaugeMetricFamily("ccwf_disk_size_bytes", "The size of that file system.", disk.total)
        yield _gauge(
            "certificate_days_left",
            "Days until a certificate expires.",
            ("kind", "holder"),
            ((holder, (expires - reading.time) / _DAY) for holder, expires in reading.expiries.items()),
        )


def _connections(reading: Reading) -> Iterator[Metric]:
    if reading.reaches_server is not None:
        yield GaugeMetricFamily("ccwf_server_connected", "Whether this site is connected.", reading.reaches_server)
        return
    yield GaugeMetricFamily("ccwf_sites_connected", "How many sites are connected.", sum(reading.sites.values()))
    yield _gauge(
        "site_connected",
        "Whether a site is connected. Disabled sites are left out.",
        ("site",),
        (((site,), is_connected) for site, is_connected in reading.sites.items()),
    )


def _jobs(reading: Reading) -> Iterator[Metric]:
    jobs = reading.jobs
    yield _gauge(
        "job_state",
        "Always 1. The state is queued, running, waiting or failed.",
        (*_OF_A_JOB, "state"),
        (((job.job, job.name, job.state), 1) for job in jobs),
    )
    yield _gauge(
        "job_round",
        "The last round, from 0, that the job has committed in its current workflow.",
        _OF_A_JOB,
        (((job.job, job.name), job.round) for job in jobs if job.round is not None),
    )
    yield _gauge(
        "job_seconds_since_commit",
        "Seconds since a running or waiting job last committed a round, or since it started.",
        _OF_A_JOB,
        (((job.job, job.name), max(reading.time - job.committed, 0)) for job in jobs if job.committed is not None),
    )


def _gauge(name: str, meaning: str, labels: Sequence[str], samples: Iterable[tuple[Sequence[str], float]]) -> Metric:
    gauge = GaugeMetricFamily(f"ccwf_{name}", meaning, labels=labels)
    for label_values, value in samples:
        gauge.add_metric(label_values, value)
    return gauge
