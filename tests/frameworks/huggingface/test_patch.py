"""A patched trainer at one site, whose script runs in this process, with the test as its workflow."""

import asyncio
import gc
import json
import textwrap

import pytest
import torch
from peft import get_peft_model_state_dict, set_peft_model_state_dict

import ccwf
from ccwf.tensors.packed import pack
from tests.end_to_end.harness import ROOT
from tests.executors.conftest import only_command, only_script, site  # noqa: F401
from tests.executors.job_process import JobProcess
from tests.frameworks.huggingface import tiny

ROUNDS = 9  # of JobProcess's workflow
PRELUDE = """
import json, random, torch, transformers
import nvflare.client.hf as flare
from tests.frameworks.huggingface import tiny
"""
LOOP = """
while flare.is_running():
    trainer.evaluate()
    trainer.train()
"""
TRAIN_FIRST = """
while flare.is_running():
    trainer.train()
    trainer.evaluate()
"""


class Hospital(JobProcess):
    """`setup` makes and patches `trainer`. Models go in and come out as state dicts."""

    def __init__(self, place, setup, loop=LOOP, tasks=("train", "evaluate", "submit_model"), **arguments):
        super().__init__(
            place, PRELUDE + textwrap.dedent(setup) + textwrap.dedent(loop), tasks=list(tasks), **arguments
        )

    def train(self, round, model):
        start = pack(model)
        outcome = asyncio.run(self._tasks.train(start, self._moment(round)))
        self.score = outcome.score
        return ccwf.to_torch((outcome.model or start).copy())

    def rounds(self, rounds, model):
        for round in rounds:
            model = self.train(round, model)
        return model

    def evaluate(self, round, model):
        return asyncio.run(self._tasks.evaluate(pack(model), self._moment(round)))

    def submit_model(self):
        self.go_back_to(committed=0)
        self.workflow = 1
        return ccwf.to_torch(asyncio.run(self._tasks.own_model(self._moment(0))).copy())


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Each call of a trainer's `train` collects garbage, which takes far longer than these models' training."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def hospital(site):  # noqa: F811
    return lambda *arguments, **keywords: Hospital(site, *arguments, **keywords)


def assert_same(one, other):
    torch.testing.assert_close(dict(one), dict(other), rtol=0, atol=0)


def loaded(weights):
    model = tiny.model()
    model.load_state_dict(weights)
    return model


@only_script
@pytest.mark.parametrize(
    ("options", "arguments", "steps"),
    [
        ("", {"warmup_steps": 4}, 5),
        ("local_steps=2", {"gradient_accumulation_steps": 2, "lr_scheduler_type": "cosine"}, 2),
        ("local_epochs=0.5", {"max_steps": 100, "bf16": True}, 3),
        ("", {"max_steps": 1}, 1),
    ],
)
def test_the_rounds_are_one_training_run_whatever_is_scored_or_restarted_between(hospital, options, arguments, steps):
    one_run = tiny.trainer(loaded(tiny.first_model()), **arguments | {"max_steps": steps * ROUNDS})
    one_run.evaluate()
    one_run.train()

    process = hospital(f"trainer = flare.patch(tiny.trainer(**{arguments}), {options})")
    process.evaluate(0, tiny.model(seed=2).state_dict())
    model = process.rounds(range(2), tiny.first_model())
    process.restart(committed=1)
    process.evaluate(1, tiny.model(seed=2).state_dict())
    model = process.rounds(range(2, 4), model)
    process.train(4, tiny.first_model())  # a round that the job throws away
    process.go_back_to(committed=3)
    assert_same(process.rounds(range(4, ROUNDS), model), one_run.model.state_dict())
    assert process.warnings == []


@only_script
def test_a_later_workflow_trains_on_though_the_schedule_has_ended(hospital):
    process = hospital("trainer = flare.patch(tiny.trainer(), local_steps=1)", tasks=["train"])
    model = process.rounds(range(ROUNDS), tiny.first_model())
    process.workflow = 1
    assert not torch.equal(process.train(0, model)["lm_head.weight"], model["lm_head.weight"])


@only_script
def test_a_script_that_starts_again_gets_its_new_length_of_a_round_and_is_told_of_its_old_rate(hospital, site):  # noqa: F811
    process = hospital("trainer = flare.patch(tiny.trainer(**json.loads(Path('arguments').read_text())))")
    site.write("arguments", '{"max_steps": 1}')
    model = process.train(0, tiny.first_model())
    assert (process.score.examples, process.warnings) == (2, [])
    site.write("arguments", '{"max_steps": 3, "learning_rate": 0.5}')
    process.restart(committed=0)
    process.train(1, model)
    assert process.score.examples == 6
    [warning] = process.warnings
    assert warning.startswith("the script has changed its learning rate")


@only_script
def test_a_round_after_the_end_of_the_scripts_own_schedule_is_warned_of(hospital):
    setup = """
        network = tiny.model()
        optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
        others = {"optimizers": (optimizer, transformers.get_linear_schedule_with_warmup(optimizer, 0, 5))}
        trainer = flare.patch(tiny.trainer(network, others=others))
    """
    process = hospital(setup)
    first = process.train(0, tiny.first_model())
    assert process.warnings == []
    assert_same(process.train(1, first), first)
    assert any(warning.startswith("the learning rate was 0 in every step") for warning in process.warnings)


@only_script
def test_without_restore_state_each_round_is_a_run_of_its_own(hospital):
    process = hospital(
        "trainer = flare.patch(tiny.trainer(logging_steps=1), restore_state=False, local_steps=2, stream_metrics=True)"
    )
    first = process.train(0, tiny.first_model())
    second = process.train(1, first)
    logged = [(event.step, event.value) for event in process.events if getattr(event, "name", "") == "learning_rate"]
    assert logged == [(1, 0.01), (2, 0.005), (3, 0.01), (4, 0.005)]
    process.restart(committed=0)
    assert_same(process.train(1, first), second)
    assert process.warnings == []


@only_script
@pytest.mark.parametrize("loop", [LOOP, TRAIN_FIRST], ids=["evaluate first", "train first"])
def test_the_received_model_is_scored_and_the_trained_one_submitted_in_either_order_of_calls(hospital, loop):
    process = hospital("trainer = flare.patch(tiny.trainer())", loop)
    trained = process.train(0, tiny.first_model())
    first_loss = tiny.trainer(loaded(tiny.first_model())).evaluate()["eval_loss"]
    assert process.score.metrics == ({"eval_loss": first_loss} if loop == LOOP else {})
    score = process.evaluate(0, tiny.first_model())
    assert (score.metrics, score.examples) == ({"eval_loss": first_loss}, 3)
    assert_same(process.submit_model(), trained)


@only_script
def test_several_data_sets_are_scored_together_and_scores_within_training_are_not_the_models(hospital):
    setup = """
        test = {"a": tiny.rows(2, seed=1), "b": tiny.rows(3, seed=2)}
        trainer = flare.patch(tiny.trainer(test=test, eval_strategy="steps", eval_steps=2))
    """
    process = hospital(setup)
    score = process.evaluate(0, tiny.first_model())
    assert (list(score.metrics), score.examples) == (["eval_a_loss", "eval_b_loss"], 5)
    process.train(0, tiny.first_model())
    assert process.score.metrics == score.metrics


@only_script
def test_a_metric_that_pools_stays_one_and_breaks_neither_the_state_nor_a_checkpoint(hospital):
    setup = """
        import ccwf
        others = {"compute_metrics": lambda scored: {"texts": ccwf.Sum(len(scored.label_ids))}}
        trainer = tiny.trainer(others=others, eval_strategy="epoch", save_strategy="epoch", output_dir="checkpoints")
        flare.patch(trainer, stream_metrics=True)
    """
    process = hospital(setup)
    model = process.rounds(range(2), tiny.first_model())
    score = process.evaluate(1, model)
    assert score.metrics["eval_texts"] == 3
    assert list(score.pooled) == ["eval_texts"]
    assert process.warnings == []


@only_script
@pytest.mark.parametrize(
    ("setup", "weight"),
    [
        ("trainer = tiny.trainer(num_train_epochs=2)", 9),
        ("trainer = tiny.trainer(max_steps=2, gradient_accumulation_steps=2)", 8),
        ("trainer = tiny.trainer(include_num_input_tokens_seen='all')", 9 * 6),
        ("trainer = tiny.trainer(); trainer.model.__fl_meta__ = {'NUM_STEPS_CURRENT_ROUND': 77}", 77),
        ("trainer = tiny.trainer(train=[], test=[])", 0),
    ],
)
def test_a_sites_weight(hospital, setup, weight):
    process = hospital(f"{setup}\nflare.patch(trainer)")
    process.rounds(range(2), tiny.first_model())
    assert process.score.examples == weight


@only_script
def test_an_adapter_is_exchanged_under_the_names_of_its_file_and_a_prefix(hospital):
    one_run = tiny.trainer(tiny.adapted(), max_steps=ROUNDS)
    set_peft_model_state_dict(one_run.model, tiny.first_adapter())
    one_run.evaluate()
    one_run.train()

    def prefixed(weights):
        return {f"model.{name}": value for name, value in weights.items()}

    process = hospital("trainer = flare.patch(tiny.trainer(tiny.adapted()), server_key_prefix='model.', local_steps=1)")
    adapter = process.rounds(range(3), prefixed(tiny.first_adapter()))
    process.restart(committed=2)
    assert_same(process.rounds(range(3, ROUNDS), adapter), prefixed(get_peft_model_state_dict(one_run.model)))
    assert process.warnings == []


@only_script
def test_of_a_whole_model_only_the_adapter_is_sent_and_the_base_is_the_jobs_after_a_restart_too(hospital):
    whole = tiny.adapted(seed=1).state_dict()
    process = hospital("trainer = flare.patch(tiny.trainer(tiny.adapted(seed=2)), local_steps=2)")
    first = process.train(0, whole)
    assert set(process.score.omitted) == {name for name in whole if "lora_" not in name}
    second = process.train(1, first)
    process.restart(committed=0)
    assert_same(process.train(1, first), second)
    assert [warning for warning in process.warnings if "train.py" in warning] == []


@only_script
def test_tensors_that_the_jobs_model_lacks_go_on_training_at_the_site(hospital):
    shared = {name: value for name, value in tiny.first_model().items() if ".mlp." not in name}
    process = hospital("trainer = flare.patch(tiny.trainer(), load_state_dict_strict=False)")
    first = process.train(0, shared)
    second = process.train(1, first)
    process.restart(committed=0)
    assert_same(process.train(1, first), second)
    [warning] = process.warnings
    assert warning.startswith("the job's model lacks 'transformer.h.0.mlp.c_fc.weight'")


@only_script
def test_a_tied_tensor_may_be_missing_as_it_is_from_a_models_file(hospital):
    model = {name: value for name, value in tiny.first_model().items() if name != "lm_head.weight"}
    assert hospital("trainer = flare.patch(tiny.trainer())").train(0, model).keys() == model.keys()


@only_script
def test_a_model_that_the_trainer_makes_anew_for_each_round_is_given_the_jobs(hospital):
    process = hospital(
        "trainer = flare.patch(tiny.trainer(learning_rate=0, others={'model_init': lambda: tiny.model()}))"
    )
    assert_same(process.rounds(range(2), tiny.first_model()), tiny.first_model())


@only_script
def test_a_checkpoint_of_the_scripts_starts_the_first_round_only(hospital, site, tmp_path):  # noqa: F811
    tiny.trainer(output_dir=str(tmp_path), save_strategy="steps", max_steps=3).train()
    loop = f"""
        while flare.is_running():
            trainer.train(resume_from_checkpoint="{tmp_path}/checkpoint-3")
            flare.log("step", trainer.state.global_step)
    """
    process = hospital("trainer = flare.patch(tiny.trainer(), local_steps=2)\n", loop)
    process.rounds(range(2), tiny.first_model())
    assert process.logged == [("step", 0, 5), ("step", 1, 7)]


@only_script
def test_callbacks_keep_their_state_and_the_script_its_own_random_numbers(hospital, site):  # noqa: F811
    setup = """
        stopping = transformers.EarlyStoppingCallback(early_stopping_patience=99, early_stopping_threshold=9)
        arguments = {"eval_strategy": "epoch", "metric_for_best_model": "loss", "others": {"callbacks": [stopping]}}
        trainer = flare.patch(tiny.trainer(**arguments))
    """
    loop = """
        draws = []
        while flare.is_running():
            draws.append(random.random())
            trainer.train()
        seen = [stopping.early_stopping_patience_counter, len(set(draws)), list(trainer.evaluate())[0]]
        Path("seen").write_text(json.dumps(seen))
    """
    process = hospital(setup, loop)
    model = process.rounds(range(2), tiny.first_model())
    process.restart(committed=1)
    process.rounds(range(2, 5), model)
    process.finish()
    assert json.loads((site.folder / "seen").read_text()) == [4, 3, "eval_loss"]


@only_script
def test_a_script_that_takes_one_task_and_ends_goes_on_too(hospital):
    one_run = tiny.trainer(loaded(tiny.first_model()), max_steps=ROUNDS)
    one_run.train()
    process = hospital("trainer = flare.patch(tiny.trainer(), local_steps=1)\n", "trainer.train()")
    assert_same(process.rounds(range(ROUNDS), tiny.first_model()), one_run.model.state_dict())


@only_script
@pytest.mark.parametrize(
    ("setup", "error"),
    [
        ("flare.patch(tiny.model())", "takes a transformers.Trainer, not GPT2LMHeadModel"),
        ("flare.patch(tiny.trainer(), local_epochs=1, local_steps=1)", "not both"),
        ("flare.patch(tiny.trainer(), local_steps=0)", "local_steps must be a number of 1 or more"),
        ("flare.patch(tiny.trainer(), local_epochs='all')", "local_epochs must be a number above 0"),
        ("flare.patch(tiny.trainer(), params_scope='lora')", "params_scope must be"),
        ("flare.patch(tiny.trainer(), params_scope='adapter')", "needs a model with a PEFT adapter"),
        ("flare.patch(tiny.trainer(load_best_model_at_end=True))", "a model of an earlier round"),
        ("flare.patch(tiny.trainer(bf16_full_eval=True))", "would train in torch.bfloat16"),
        ("t = tiny.trainer(); t.is_fsdp_enabled = True; flare.patch(t)", "DeepSpeed or FSDP"),
        ("t = tiny.trainer(); t.create_optimizer(); flare.patch(t, restore_state=False)", "a new optimizer"),
        ("t = tiny.trainer(); os.environ['WORLD_SIZE'] = '2'; flare.patch(t)", r"use_cpu=True"),
        ("flare.patch(flare.patch(flare.patch(tiny.trainer())), local_steps=1)", "with other arguments"),
        ("flare.patch(tiny.trainer()); flare.patch(tiny.trainer())", "only one Trainer"),
        ("trainer = flare.patch(tiny.trainer(tiny.model(width=4)))", r"shape \(20, 8\) in the job's model"),
        ("trainer = flare.patch(tiny.trainer(tiny.adapted()))", "no tensor in common.*server_key_prefix"),
        ("trainer = flare.patch(tiny.trainer()); trainer.model.head = torch.nn.Linear(1, 1)", "lacks 'head.weight'"),
        ("trainer = flare.patch(tiny.trainer()); trainer.train = lambda: None", r"has to call trainer.train\(\)"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(hospital, setup, error):
    with pytest.raises(ccwf.Error, match=error):
        hospital(setup).train(0, tiny.first_model())


@pytest.mark.timeout(600)
@only_command
def test_two_ranks_under_torchrun_train_one_model_and_recover_with_the_same_bytes(hospital, site):  # noqa: F811
    loop = """
        while flare.is_running():
            trainer.evaluate()
            trainer.train()
            torch.save(trainer.model.state_dict(), f"model of rank {trainer.args.process_index}")
    """
    setup = """
        rank = int(os.environ["RANK"])  # each rank starts with a model and random generators of its own
        trainer = flare.patch(tiny.trainer(tiny.model(seed=rank), seed=rank, data_seed=0), local_steps=2)
    """
    process = hospital(
        setup,
        loop,
        program="python -m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0",
        env={"PYTHONPATH": str(ROOT)},
    )
    first = process.train(0, tiny.first_model())
    assert process.score.examples == 8
    score = process.evaluate(0, first)
    assert score.examples == 3
    assert score.metrics["eval_loss"] == pytest.approx(tiny.trainer(loaded(first)).evaluate()["eval_loss"], rel=0.02)
    second = process.train(1, first)
    process.restart(committed=0)
    assert_same(process.train(1, first), second)
    process.finish()
    assert_same(torch.load(site.folder / "model of rank 1"), second)
    assert process.warnings == []
