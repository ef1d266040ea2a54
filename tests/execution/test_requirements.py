"""A job's `requires` is checked at every site before the job starts."""

import pytest

import ccwf
from ccwf.execution.requirements import check_requirements
from tests.end_to_end.harness import write_job
from tests.job.folder import Folder
from tests.sandbox import needs
from tests.support.packages import install


@pytest.fixture
def installed(tmp_path, monkeypatch):
    directory = tmp_path / "packages"
    extras = ["Provides-Extra: dicom", "Provides-Extra: all", "Provides-Extra: plots", "Requires-Dist: unchecked"]
    extras += ['Requires-Dist: scan-reader>=2; extra == "dicom"', 'Requires-Dist: imaging[all,dicom]; extra == "all"']
    install(directory, "imaging", "1.4.0", *extras, 'Requires-Dist: numpy; extra == "plots"')
    install(directory, "scan-reader", "1.0")
    install(directory, "gpu-build", "2.9.0a0+git50eac81.nv25")
    install(directory, "unversioned", "master")
    monkeypatch.syspath_prepend(directory)
    return directory


@pytest.mark.parametrize(
    "text",
    [
        "imaging",
        "Imaging >= 1.4, <2",
        "imaging==1.4.*",
        "imaging[plots]",
        "Scan_Reader",
        "gpu-build>=2.6",
        "unversioned",
        "absent; python_version < '3'",
    ],
)
def test_what_pip_would_take_as_installed_passes(installed, text):
    with pytest.raises(ccwf.Error) as caught:
        check_requirements([text, "lacking"])
    assert str(caught.value) == "the job requires lacking (lacking is not installed)"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("imaging>=1.10", "imaging 1.4.0 is installed"),
        ("imaging[dicom]", "scan-reader 1.0 is installed"),
        ("imaging[all]", "scan-reader 1.0 is installed"),
        ("imaging[nifti]", "imaging 1.4.0 has no extra 'nifti'"),
        ("unversioned>=1", "unversioned master is installed"),
    ],
)
def test_each_requirement_that_is_not_met_is_named(installed, text, words):
    with pytest.raises(ccwf.Error) as caught:
        check_requirements([text, "numpy", "absent"])
    assert str(caught.value) == f"the job requires {text} ({words}), absent (absent is not installed)"


@pytest.mark.parametrize(
    ("requires", "words"),
    [
        (["monai=1.4"], "'monai=1.4' is not a requirement"),
        (["-r requirements.txt"], "is not a requirement"),
        (["monai; os_name ~= 'x'"], "is not a requirement"),
        (["monai @ https://example.org/monai.zip"], "nothing is installed"),
        (["m" * 300], "at most 200 characters"),
        ({"monai": "1.4"}, "requires must be a list"),
    ],
)
def test_check_refuses_what_is_no_requirement(tmp_path, requires, words):
    assert words in Folder(write_job(tmp_path, requires=requires)).fault()


@pytest.mark.parametrize("backend", ["processes", "pool"])
def test_a_missing_package_is_named_before_the_code_is_imported(tmp_path, backend):
    job = write_job(tmp_path, "import absent", requires=["numpy>=1", "absent>=1.4"])
    result = ccwf.simulate(job, workspace=tmp_path / "run", backend=backend)
    assert "the job requires absent>=1.4 (absent is not installed)" in str(result.error)
    # A site with a process of its own refuses at once, and not only when its first workflow is configured.
    assert ("refused the job" in str(result.error)) == (backend == "processes")


@needs.bubblewrap
def test_the_packages_that_count_are_those_in_the_sandbox(tmp_path, installed):
    policy = tmp_path / "settings.yaml"
    policy.write_text(f"sandbox: true\nenvironment: ['PYTHONPATH={installed}']")
    job = write_job(tmp_path, workflows=[{"use": "swarm", "num_rounds": 1}], requires=["imaging>=1.4"])
    assert ccwf.simulate(job, workspace=tmp_path / "run", policy=policy).error is None
