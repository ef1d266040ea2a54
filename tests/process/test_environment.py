import pytest

from ccwf.process.environment import with_environment


@pytest.mark.parametrize(
    ("name", "value"), [("MALLOC_TRIM_THRESHOLD_", "0"), ("GLIBC_TUNABLES", "glibc.malloc.mmap_threshold=4096")]
)
def test_the_users_own_allocator_settings_are_left_as_they_are(monkeypatch, name, value):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    monkeypatch.setenv(name, value)
    assert with_environment({}).get("GLIBC_TUNABLES") == (value if name == "GLIBC_TUNABLES" else None)


def test_other_tunables_are_kept_beside_ours(monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.pthread.rseq=0")
    assert {"glibc.pthread.rseq=0", "glibc.malloc.hugetlb=1"} <= set(with_environment({})["GLIBC_TUNABLES"].split(":"))
