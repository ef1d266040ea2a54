"""job.yaml's `weights`."""

import pytest

import ccwf
from ccwf.job.load import load_job


def test_buffers_are_patterns(job):
    job.write('weights: {buffers: ["*.queue", 3]}')
    assert load_job(job.path).buffers == ("*.queue", "3")


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ('{local: [head, "**"]}', "weights.local has '[*][*]', which matches every tensor"),
        ("{local: {a: b}}", "weights.local"),
        ("{bufers: [a]}", "weights has no key 'bufers'"),
        ("{buffers: {a: b}}", "weights.buffers"),
        ("init.pt", "weights must be a mapping"),
    ],
)
def test_anything_else_is_refused_by_name(job, text, fault):
    job.write(f"weights: {text}")
    with pytest.raises(ccwf.ConfigError, match=f"job.yaml:1: .*{fault}"):
        load_job(job.path)
