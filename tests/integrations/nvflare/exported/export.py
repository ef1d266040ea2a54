"""The cases of tests/benchmarks/compare.py. It runs in NVFlare's environment: python export.py DIR"""

import sys

from net import Net
from nvflare.app_common.aggregators import InTimeAccumulateWeightedAggregator
from nvflare.app_common.ccwf import ccwf_job
from nvflare.app_common.ccwf.comps.np_file_model_persistor import NPFileModelPersistor
from nvflare.app_common.ccwf.comps.np_trainer import NPTrainer
from nvflare.app_common.ccwf.comps.simple_model_shareable_generator import SimpleModelShareableGenerator
from nvflare.app_common.widgets.validation_json_generator import ValidationJsonGenerator
from nvflare.app_opt.pt.file_model_persistor import PTFileModelPersistor
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.app_opt.pt.recipes.swarm import SwarmLearningRecipe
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
