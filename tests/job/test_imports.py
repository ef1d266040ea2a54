"""`check` refuses a script whose use of NVFlare is sure to fail, and no other."""

import subprocess
import sys
from pathlib import Path

import pytest

from ccwf.job.imports import missing_part, provided_packages, usual_names
from ccwf.job.load import load_job

FLARE = "import nvflare.client as flare\n"
AGENT = "import nvflare.client.ipc_agent"


@pytest.fixture
def scripted(job):
    return job.write("executor: {script: train.py}")


@pytest.mark.parametrize(
    ("code", "line", "name"),
    [
        (f"\n{AGENT} as flare", 2, "nvflare.client.ipc_agent"),
        ("from nvflare.client.ipc_agent import IPCAgent", 1, "nvflare.client.ipc_agent"),
        ("from nvflare.client import ipc_agent", 1, "nvflare.client.ipc_agent"),
        ("from nvflare.apis.dxo import MetaKey, DXO", 1, "nvflare.apis.dxo.DXO"),
        ("from nvflare.app_opt.xgboost.data_loader import XGBDataLoader", 1, "nvflare.app_opt.xgboost"),
        ("import ccwf.client.keras", 1, "ccwf.client.keras"),
        (f"{FLARE}@flare.federate\ndef train(): ...", 2, "nvflare.client.federate"),
        (f"{FLARE}def main():\n  print(flare.get_agent().x)\nmain()", 3, "nvflare.client.get_agent"),
        ("import nvflare.client\nnvflare.client.MetaKey.CONFIGS", 2, "nvflare.client.MetaKey.CONFIGS"),
        ("from nvflare import client\nclient.IPCAgent", 2, "nvflare.client.IPCAgent"),
        (f"try:\n  {AGENT}\nexcept KeyError: pass", 2, "nvflare.client.ipc_agent"),
        (f"try:\n  {AGENT}\nexcept Exception:\n  raise", 2, "nvflare.client.ipc_agent"),
        (f"try:\n  {AGENT}\nexcept ImportError:\n  sys.exit('no agent')", 2, "nvflare.client.ipc_agent"),
        (f"try:\n  import nvflare.agent\nexcept ImportError:\n  {AGENT}", 4, "nvflare.client.ipc_agent"),
        (f"if __name__ == '__main__':\n  {AGENT}", 2, "nvflare.client.ipc_agent"),
    ],
)
def test_a_name_that_a_script_would_not_find_is_refused_with_its_line(scripted, code, line, name):
    scripted.add("train.py", f"#\n{code}")
    assert scripted.fault().startswith(f"job.yaml:1: train.py:{line + 1}: {name} is not available in a ccwf job. ")


@pytest.mark.parametrize(
    "code",
    [
        f"try:\n  {AGENT}\nexcept (ImportError, KeyError): pass",
        f"try:\n  {AGENT}\nexcept ImportError:\n  import nvflare.client\nelse:\n  {AGENT}",
        f"with contextlib.suppress(ModuleNotFoundError):\n  {AGENT}",
        f"if typing.TYPE_CHECKING:\n  {AGENT}",
        f"{FLARE}if hasattr(flare, 'get_agent'): flare.get_agent()",
        f"{FLARE}try: flare.get_agent()\nexcept AttributeError: pass",
        f"{FLARE}def brightness(flare): return flare.peak",
        f"{FLARE}flare.MetaKey.NUM_STEPS_CURRENT_ROUND.lower(), flare.ParamsType.DIFF.value, flare.api.init",
        "from nvflare.client import *\nfrom nvflare.client.tracking import MLflowWriter",
        "from nvflare.app_common.abstract.fl_model import FLModel, ParamsType\nParamsType.FULL",
        "import nvflare.app_common.np.constants\nnvflare.app_common.np.constants.NPConstants.NUMPY_KEY",
        "import nvflare.client.lightning as flare\nflare.patch, flare.logger, flare.FLCallback, flare.get_config",
        "from nvflare.app_opt.lightning.loggers.client_logger import ClientLogger",
        "import monai, nvflare_tools, export_helper",
    ],
)
def test_what_is_guarded_or_provided_is_no_fault(scripted, code):
    scripted.add("train.py", code)
    scripted.add("export_job.py", "from nvflare import FedJob")
    scripted.add("export_helper.py", "if __name__ == '__main__':\n  from nvflare import FedJob")
    assert scripted.load().executor.script == "train.py"


@pytest.mark.parametrize(
    ("code", "place"),
    [
        (f"def export():\n  {AGENT}", "train.py:2"),
        (f"def export():\n  {AGENT}\nif '--export' in sys.argv: export()", "train.py:2"),
        (f"{FLARE}config = options.verbose and flare.get_agent()", "train.py:2"),
        (f"try:\n  import nvflare.client\nexcept ImportError:\n  {AGENT}", "train.py:4"),
        ("try:\n  from . import other\nexcept ImportError:\n  import other", "other.py:1"),
        ("if options.agent:\n  import other", "other.py:1"),
    ],
)
def test_a_line_that_may_never_run_only_gets_a_note(scripted, code, place):
    scripted.add("train.py", code)
    scripted.add("other.py", AGENT)
    (note,) = scripted.load().notes
    assert f"the script fails if it reaches {place}: nvflare.client." in note


def test_a_job_that_has_started_is_not_refused(scripted):
    scripted.add("train.py", AGENT)
    assert load_job(scripted.path, started=True).executor.script == "train.py"


@pytest.mark.parametrize(
    "executor",
    [
        "{script: train.py}",
        "{command: torchrun --nproc_per_node 2 train.py}",
        "{command: python -m train}",
        "{command: bash run.sh}",
        "{command: sh -c 'python train.py'}",
    ],
)
def test_the_jobs_modules_are_followed_from_however_the_script_starts(job, executor):
    job.write(f"executor: {executor}")
    job.add("run.sh", "# python task.py\nexec python train.py")
    job.add("train.py", "from lib.steps import step")
    job.add("lib/steps.py", "import train\nfrom . import losses, broken")
    job.add("lib/losses.py", AGENT)
    job.add("lib/broken.py", "x = = 1")
    places = sorted(fault.split(": ")[1] for fault in job.faults())
    assert places == ["lib/broken.py:1", "lib/losses.py:1"]


def test_the_models_module_is_read_too(scripted):
    scripted.add("train.py", FLARE)
    scripted.add("task.py", f"{AGENT}\ndef initial_model(ctx): ...")
    assert "task.py:1: nvflare.client.ipc_agent" in scripted.fault()


@pytest.mark.parametrize("package", provided_packages(), ids=lambda package: package.name)
def test_the_names_that_are_taken_on_trust_exist(package):
    trusted = [(name, module) for module, names in usual_names(package).items() for name in (module, *names)]
    assert [name for name, module in trusted if missing_part(package, name, module)] == []


def test_checking_a_usual_script_imports_no_numpy():
    example = Path(__file__).parents[2] / "jobs" / "pytorch-cnn"
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "ccwf", "check", example], capture_output=True)
    assert (done.returncode, b" numpy\n" in done.stderr) == (0, False)


def test_a_guard_that_check_accepts_holds_when_the_script_runs():
    install = "import ccwf.integrations.nvflare.provided.aliases as a; a.install()"
    code = f"{install}\ntry: {AGENT}\nexcept ModuleNotFoundError: print('held')"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "held\n"
