"""Counting cores under the control groups of containers and services, which are laid out here as Linux shows them."""

import os

import pytest

from ccwf.cores import cores

V1 = "cpu.cfs_quota_us"
V2 = "cpu.max"


@pytest.fixture
def count(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)

    def count(membership, quotas, top="/"):
        mount = tmp_path / "groups"
        kind = "cgroup2 cgroup2 rw" if membership.startswith("0::") else "cgroup cgroup rw,cpu,cpuacct"
        (tmp_path / "cgroup").write_text(f"5:cpuset:/elsewhere\n{membership}\n")
        (tmp_path / "mountinfo").write_text(
            f"22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n37 22 0:33 {top} {mount} rw shared:9 - {kind}\n"
        )
        for name, text in quotas.items():
            (mount / name).parent.mkdir(parents=True, exist_ok=True)
            (mount / name).write_text(f"{text}\n")
            if name.endswith(V1):
                (mount / name).with_name("cpu.cfs_period_us").write_text("50000\n")
        return cores(tmp_path)

    return count


@pytest.mark.parametrize(
    ("membership", "quotas", "top", "expected"),
    [
        pytest.param("0::/", {V2: "200000 100000"}, "/", 2, id="a container"),
        pytest.param("0::/", {V2: "250000 100000"}, "/", 3, id="a part of a core counts"),
        pytest.param("0::/", {V2: "10000 100000"}, "/", 1, id="less than one"),
        pytest.param("0::/", {V2: "max 100000"}, "/", 16, id="no quota"),
        pytest.param("0::/", {V2: "6400000 100000"}, "/", 16, id="the affinity is less"),
        pytest.param("0::/a/b", {f"a/b/{V2}": "400000 100000", f"a/c/{V2}": "1000 100000"}, "/", 4, id="a service"),
        pytest.param("0::/a/b", {f"a/{V2}": "300000 100000", f"a/b/{V2}": "800000 100000"}, "/", 3, id="its slice"),
        pytest.param("4:cpu,cpuacct:/docker/1f", {V1: 100000}, "/docker/1f", 2, id="a container, version 1"),
        pytest.param("4:cpu,cpuacct:/a:b", {V1: -1, f"a:b/{V1}": 250000}, "/", 5, id="a service, version 1"),
        pytest.param("4:cpu,cpuacct:/", {V1: -1}, "/", 16, id="no quota, version 1"),
    ],
)
def test_the_least_of_the_affinity_and_all_quotas_counts(count, membership, quotas, top, expected):
    assert count(membership, quotas, top) == expected


def test_a_system_without_control_groups_has_all_its_cores(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert cores(tmp_path) == os.cpu_count()
