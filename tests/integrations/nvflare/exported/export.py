"""The cases of tests/benchmarks/compare.py. It runs in NVFlare's environment: python export.py DIR"""

import sys

from net import Net
from nvflare.app_common.aggregators import InTimeAccumulateWeightedAggregator
from nvflare.app_common.ccwf import ccwf_job
from nvflare.app_common.ccwf.comps.np_file_model_persistor import NPFileModelPersistor
from nvflare.app_common.ccwf.comps.np_trainer import NPTrainer
from nvflare.app_common.ccwf.comps.simple_model_shareable_generator import SimpleModelShareableGenerator
from nvflare.app_common.np import np_trainer
from nvflare.app_common.shareablegenerators import FullModelShareableGenerator
from nvflare.app_common.widgets.validation_json_generator import ValidationJsonGenerator
from nvflare.app_common.workflows.cross_site_eval import CrossSiteEval
from nvflare.app_common.workflows.cross_site_model_eval import CrossSiteModelEval
from nvflare.app_common.workflows.cyclic import Cyclic
from nvflare.app_common.workflows.cyclic_ctl import CyclicController
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.app_common.workflows.global_model_eval import GlobalModelEval
from nvflare.app_opt.pt.fedopt_ctl import FedOpt
from nvflare.app_opt.pt.file_model_locator import PTFileModelLocator
from nvflare.app_opt.pt.file_model_persistor import PTFileModelPersistor
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.app_opt.pt.recipes.fedopt import FedOptRecipe
from nvflare.app_opt.pt.recipes.swarm import SwarmLearningRecipe
from nvflare.job_config.api import FedJob
from nvflare.job_config.script_runner import FrameworkType, ScriptRunner

OUT, ROUNDS, SITES, ARGS = sys.argv[1], 2, 2, "--lr 0.05"


def numpy_script(**options):
    return ScriptRunner("train_numpy.py", framework=FrameworkType.NUMPY, **options), NPFileModelPersistor()


def torch_script(**options):
    return ScriptRunner("train_torch.py", ARGS, **options), PTFileModelPersistor(model=Net(hidden=8))


def export(name, executor, persistor, *, evaluate=False, **aggregation):
    job = ccwf_job.CCWFJob(name, min_clients=SITES, executor_tasks=None if evaluate else ["train"])
    parts = executor, persistor, SimpleModelShareableGenerator()
    server = {"num_rounds": ROUNDS, "starting_client": "site-1", "start_task_timeout": 300}
    evaluation = ccwf_job.CrossSiteEvalConfig(eval_task_timeout=300) if evaluate else None
    if name.startswith("swarm"):
        aggregator = InTimeAccumulateWeightedAggregator(**aggregation)
        client = ccwf_job.SwarmClientConfig(*parts, aggregator, min_responses_required=SITES)  # or late ones are lost
        job.add_swarm(ccwf_job.SwarmServerConfig(**server), client, evaluation)
    else:
        if name.endswith("listed"):  # with no starting_client, the first that is listed starts
            server |= {"participating_clients": ["site-2", "site-1"], "starting_client": ""}
        job.add_cyclic(ccwf_job.CyclicServerConfig(**server), ccwf_job.CyclicClientConfig(*parts), evaluation)
    if evaluate:
        job.to_server(ValidationJsonGenerator())
    job.export_job(OUT)


def recipe(name, **options):
    arguments = {"script_args": ARGS}
    SwarmLearningRecipe(name, Net(hidden=8), ROUNDS, "train_torch.py", SITES, train_args=arguments, **options).export(
        OUT
    )


def server_controlled(name, executor, persistor, *workflows, **components):
    job = FedJob(name, min_clients=SITES)
    for id, component in {"persistor": persistor, **components}.items():
        job.to_server(component, id=id)
    for workflow in workflows:
        job.to_server(workflow)
    job.to_server("net.py")  # NVFlare allows some of its controllers only in a job that brings code
    job.to_clients(executor, tasks=["train", "validate", "submit_model"])
    job.export_job(OUT)


def of_torch(path, **arguments):
    return {"path": f"torch.optim.{path}", "args": arguments, "config_type": "dict"}


export("swarm-nptrainer-eval", NPTrainer(delta=0.1), NPFileModelPersistor(), evaluate=True)
export("swarm-numpy-external-diff", *numpy_script(launch_external_process=True, params_transfer_type="DIFF"))
export("cyclic-numpy", *numpy_script())
export("cyclic-numpy-listed", *numpy_script())
export("swarm-torch-eval", *torch_script(), evaluate=True, expected_data_kind="WEIGHTS")
export("cyclic-torch-external-eval", *torch_script(launch_external_process=True), evaluate=True)
recipe("swarm-recipe")
recipe(
    "swarm-recipe-external-diff",
    launch_external_process=True,
    params_transfer_type="DIFF",
    expected_data_kind="WEIGHT_DIFF",
)
FedAvgRecipe(
    name="fedavg-recipe",
    model=Net(hidden=8),
    min_clients=SITES,
    num_rounds=ROUNDS,
    train_script="train_torch.py",
    train_args=ARGS,
    aggregation_weights={"site-1": 0.7, "site-2": 2.5},  # NVFlare's swarm ignores the aggregating site's own
).export(OUT)
server_controlled(
    "cyclic-controller-eval",
    *torch_script(),
    CyclicController(num_rounds=ROUNDS, order=["site-2", "site-1"], task_assignment_timeout=300),
    CrossSiteModelEval(model_locator_id="locator"),
    shareable_generator=FullModelShareableGenerator(),
    locator=PTFileModelLocator("persistor"),
    json=ValidationJsonGenerator(),
)
server_controlled(  # NVFlare takes the sites as they connected, and NPTrainer's sum is the same in any order
    "cyclic-model-controller", np_trainer.NPTrainer(delta=0.1), NPFileModelPersistor(), Cyclic(num_rounds=ROUNDS)
)
fedopt = FedOpt(source_model=Net(hidden=8), num_clients=SITES, num_rounds=5)
fedopt.device = "cpu"  # the exporter fails on the torch.device that the controller makes of it
server_controlled(  # its default optimizer has momentum, and its default schedule turns after 3 rounds
    "fedopt-controller",
    *torch_script(params_transfer_type="DIFF"),
    fedopt,
)
server_controlled("fedavg-eval", *torch_script(), FedAvg(num_clients=SITES, num_rounds=ROUNDS), CrossSiteEval())
server_controlled(  # the weights tell in which round it stopped
    "fedavg-stop-cond-eval",
    *torch_script(),
    FedAvg(num_clients=SITES, num_rounds=10, stop_cond="loss < 5"),
    GlobalModelEval(model_locator_id="locator"),
    locator=PTFileModelLocator("persistor"),
    json=ValidationJsonGenerator(),
)
FedOptRecipe(
    name="fedopt-recipe",
    model=Net(hidden=8),
    min_clients=SITES,
    num_rounds=4,
    train_script="train_torch.py",
    train_args=ARGS,
    optimizer_args=of_torch("AdamW", lr=0.05, betas=[0.8, 0.9], eps=0.01),
    lr_scheduler_args=of_torch("lr_scheduler.StepLR", step_size=2, gamma=0.5),
).export(OUT)
