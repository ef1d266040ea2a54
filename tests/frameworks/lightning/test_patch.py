"""A patched trainer at one site, whose script runs in a thread of this process, so that Lightning is imported once."""

import numpy as np
import pytest

import ccwf
from tests.executors.job_process import JobProcess
from tests.frameworks.lightning.line import QUIET, USUAL_LOOP, script

pytestmark = [pytest.mark.parametrize("site", ["script"], indirect=True), pytest.mark.filterwarnings("ignore")]

ALL_TASKS = ["train", "evaluate", "submit_model"]


def w(value):
    return {"w": np.full(1, float(value))}


def rounds(process, count, restart_after=(), evaluate=False):
    """The updates of that many rounds, each of which starts from the last."""
    updates = [0.0]
    for number in range(count):
        updates.append(process.train(number, w=updates[-1])["w"])
        if evaluate:
            assert process.evaluate(number, w=0.5)["val/w"] == 0.5
        if number in restart_after:
            process.restart(committed=number)
    return updates[1:]


def start_again(site):
    """End the script after its training, with its state on record."""
    site.executor._settle("train", site.ctx, None)
    site.executor._script.host.dismiss()


def undisturbed(site, code, count):
    site.load(code)
    updates = [0.0]
    for number in range(count):
        updates.append(site.run(w(updates[-1]), round=number).weights["w"].item())
    site.executor.close()
    return updates[1:]


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("limit", ["max_epochs=2", "max_epochs=None, max_steps=6"])
def test_rounds_go_on_as_one_long_training_would(site, package, limit):
    import torch

    weight = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([weight], lr=0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.7)
    expected = []
    for batch in 6 * (torch.arange(10.0) / 10).split(4):
        optimizer.zero_grad()
        (weight * batch.mean() - 1).square().sum().backward()
        optimizer.step()
        schedule.step()
        expected.append(weight.item())
    assert undisturbed(site, script(f"{QUIET}options.update({limit})", package=package), 3) == expected[5::6]


def test_each_task_is_answered_by_the_usual_loop(site):
    site.load(script(), tasks=ALL_TASKS)
    assert site.run(w(3), "evaluate").metrics["val/w"] == 3
    assert site.run({}, "submit_model").weights["w"].item() == 0  # as the script built it
    update = site.run(w(5))
    trained = update.weights["w"].item()
    assert (update.metrics["val/w"], update.examples) == (5, 10)
    assert 4 < trained < 5
    score = site.run(w(7), "evaluate")
    assert (score.metrics["val/w"], score.examples) == (7, 7)
    assert site.run({}, "submit_model").weights["w"].item() == trained
    assert site.warnings == []


@pytest.mark.parametrize(
    ("setting", "counts_steps", "weights"),
    [
        ("", True, [6, 6]),
        ("options.update(accumulate_grad_batches=2)", True, [4, 4]),
        ("options.update(max_epochs=None, max_steps=2)", False, [8, 8]),
        ("train = DataLoader(rows[:3], batch_size=4); options.update(max_epochs=20)", False, [3, 3]),
        ("model.__fl_meta__ = {'NUM_STEPS_CURRENT_ROUND': 77}", True, [77, 77]),
        ("train = DataLoader(rows[:0])", False, [0, 0]),
    ],
)
def test_the_weight_of_an_update(site, setting, counts_steps, weights):
    executor = site.make(script(setting))
    executor._counts_repeated_examples = counts_steps
    executor.load(site.ctx)
    assert [site.run(w(1), round=number).examples for number in range(2)] == weights


def test_fedprox_mu_trains_as_its_term_in_the_loss_would(site):
    in_the_loss = f"""
        {QUIET}
        plain_loss = Line.training_step
        start = lambda: flare.receive().params["w"]
        Line.training_step = lambda self, *batch: plain_loss(self, *batch) + 3 / 2 * (self.w - start()).square().sum()
    """
    expected = undisturbed(site, script(in_the_loss), 2)
    asked_for = undisturbed(site, script(QUIET, f"flare.receive().meta['fedprox_mu'] = 3\n{USUAL_LOOP}"), 2)
    assert asked_for == pytest.approx(expected, rel=1e-12)
    assert asked_for != pytest.approx(undisturbed(site, script(QUIET), 2), rel=0.01)


def test_validation_within_fit_neither_reloads_nor_scores_the_model(site):
    with_validation = undisturbed(site, script(QUIET), 2)
    site.load(script(QUIET, "trainer.fit(model, train, held_out)"))
    update = site.run(w(0))
    assert (update.weights["w"].item(), update.metrics) == (with_validation[0], {})


def test_a_validation_after_fit_scores_the_next_rounds_model(site):
    site.load(script(loop="trainer.fit(model, train)\ntrainer.validate(model, held_out)"))
    assert [site.run(w(start)).metrics.get("val/w") for start in (1, 2, 3)] == [None, 2, 3]


def test_a_callbacks_average_of_the_weights_is_not_scored_in_place_of_the_jobs_model(site):
    site.load(script("options.update(callbacks=[pl.callbacks.WeightAveraging()])"), tasks=ALL_TASKS)
    tasks = [(3, "train"), (5, "evaluate"), (7, "train")]
    assert [site.run(w(start), task).metrics["val/w"] for start, task in tasks] == [3, 5, 7]


def test_a_new_learning_rate_that_the_kept_optimizer_replaces_is_warned_of(site):
    setting = """
        rate = lambda: 0.1 if flare.receive().current_round < 2 else 0.01
        Line.configure_optimizers = lambda self: torch.optim.SGD(self.parameters(), lr=rate())
        Line.on_train_epoch_end = lambda self: self.trainer.optimizers[0].param_groups[0].update(lr=0.05)
    """
    process = JobProcess(site, script(setting))
    rounds(process, 2, restart_after=[1])
    assert process.warnings == []
    process.train(2)
    (warning,) = process.warnings
    assert warning.startswith("the script has changed its learning rate")


def test_a_round_after_the_end_of_a_schedule_is_warned_of(site):
    setting = """
        def configure(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
            return [optimizer], [torch.optim.lr_scheduler.PolynomialLR(optimizer, self.trainer.max_epochs)]
        Line.configure_optimizers = configure
    """
    process = JobProcess(site, script(setting))
    first = process.train(0, w=0)["w"]
    assert process.warnings == []
    assert process.train(1, w=first)["w"] == first
    process.finish()
    assert any(warning.startswith("the learning rate was 0 in every step") for warning in process.warnings)


DATA_MODULE = """
class Rows(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(rows, 4, shuffle=True, generator=torch.Generator().manual_seed(5))
data = Rows()
"""
EARLY_STOPPING = """
stopping = pl.callbacks.EarlyStopping("val/w", min_delta=9, patience=3, mode="max")
best = pl.callbacks.ModelCheckpoint("saved", monitor="val/w", mode="max")
options.update(max_epochs=5, callbacks=[stopping, best], enable_checkpointing=True)
Line.test_step = Line.validation_step
"""
SCALER = """
scaler = torch.amp.GradScaler("cpu", growth_interval=2)
options.update(plugins=pl.plugins.MixedPrecision("16-mixed", "cpu", scaler))
Line.noise = lambda self: scaler.get_scale() / 2**20
"""
FUNCTION_IN_SCHEDULE = """
def configure(self):
    optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    schedule.describe = lambda: "halves"
    return [optimizer], [schedule]
Line.configure_optimizers = configure
"""
RECOVERING = {
    "global shuffling": script("train = DataLoader(rows, 4, shuffle=True)"),
    "the other package": script(package="pytorch_lightning"),
    "steps that end within an epoch": script("options.update(max_epochs=None, max_steps=4)"),
    "a generator": script("train = DataLoader(rows, 4, shuffle=True, generator=torch.Generator().manual_seed(5))"),
    "a generator for each fit": script(DATA_MODULE, "trainer.validate(model, held_out)\ntrainer.fit(model, data)"),
    "seeds in the loop": script(loop=f"pl.seed_everything(flare.receive().current_round)\n{USUAL_LOOP}"),
    "callbacks": script(EARLY_STOPPING, f"{USUAL_LOOP}\ntrainer.test(model, held_out, ckpt_path='best')"),
    "a scaler": script(SCALER),
    "a function in the schedule": script(FUNCTION_IN_SCHEDULE),
    "new optimizers": script("patching.update(restore_state=False)"),
}


@pytest.mark.parametrize("code", RECOVERING.values(), ids=RECOVERING)
def test_neither_restarts_nor_other_tasks_change_the_updates(site, code):
    expected = undisturbed(site, code, 4)
    process = JobProcess(site, code, tasks=ALL_TASKS)
    assert rounds(process, 4, restart_after=(0, 2), evaluate=True) == expected
    assert process.warnings == []


def test_a_round_that_is_trained_again_starts_from_the_committed_state(site):
    process = JobProcess(site, script())
    first, second = rounds(process, 2)
    process.go_back_to(0)
    process.train(1, w=9)
    process.go_back_to(-1)
    assert process.train(1, w=first)["w"] == second


def test_a_script_that_ends_after_each_task_is_like_one_that_lasts(site):
    expected = undisturbed(site, script(), 3)
    assert rounds(JobProcess(site, script(loop=f"{USUAL_LOOP}\nbreak")), 3) == expected


def test_the_sites_own_model_survives_a_restart(site):
    site.load(script(), tasks=ALL_TASKS)
    trained = site.run(w(0)).weights["w"].item()
    start_again(site)
    site.run(w(9), "evaluate")
    site.executor._settle("evaluate", site.ctx, None)
    assert site.run({}, "submit_model").weights["w"].item() == trained


def test_an_object_that_cannot_be_kept_is_warned_of_when_it_is_lost(site):
    process = JobProcess(site, script(FUNCTION_IN_SCHEDULE.replace('lambda: "halves"', "Path()")))
    rounds(process, 2, restart_after=[1])
    assert process.warnings == []
    process.train(2)
    (warning,) = process.warnings
    assert warning.startswith("the state of ExponentialLR holds an object that is no plain value")


SPLIT_ONCE = """
class Rows(pl.LightningDataModule):
    parts = None
    def setup(self, stage):
        self.parts = self.parts or torch.utils.data.random_split(rows, [6, 4], {generator})
    def train_dataloader(self):
        return DataLoader(self.parts[0], 4)
data = Rows()
"""


@pytest.mark.parametrize(("generator", "warnings"), [("", 1), ("torch.Generator().manual_seed(3)", 0)])
def test_a_split_that_a_restart_changes_is_warned_of(site, generator, warnings):
    process = JobProcess(site, script(SPLIT_ONCE.format(generator=generator), "trainer.fit(model, data)"))
    rounds(process, 3, restart_after=[1])
    assert ["another Subset of its data" in warning for warning in process.warnings] == warnings * [True]


def test_a_tensor_that_the_job_leaves_out_goes_on_training(site):
    setting = f"""
        {QUIET}
        model.own = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
        Line.training_step = lambda self, batch, index: (self.w + self.own - 9).square().sum()
        patching.update(load_state_dict_strict=False)
    """
    site.load(script(setting))
    first = site.run(w(0)).weights["own"].item()
    start_again(site)
    assert site.run(w(0)).weights["own"].item() > first > 0


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_the_callbacks_and_the_logger_can_be_given_to_either_trainer(site, package):
    expected = undisturbed(site, script(), 2)
    setting = """
        from nvflare.app_opt.lightning.callbacks import RestoreState
        from nvflare.client.lightning import FLCallback, logger
        options.update(callbacks=[FLCallback(rank=0), RestoreState()], logger=logger(prefix="site"))
    """
    assert undisturbed(site, script(setting, package=package), 2) == expected
    assert ("site-val/w", 0, 0) in site.logged


SWA = "Line.configure_callbacks = lambda self: pl.callbacks.StochasticWeightAveraging(0.1)"


@pytest.mark.parametrize("name", ["FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"])
def test_a_strategy_that_shards_the_model_is_refused(site, name):
    setting = f"""
        trainer = pl.Trainer(**options)
        trainer.strategy.__class__ = pl.strategies.{name}  # without GPUs, a trainer cannot be built with it
        flare.patch(trainer)
    """
    site.load(script(setting))
    with pytest.raises(ccwf.Error, match=f"cannot use {name}"):
        site.run(w(0))


@pytest.mark.parametrize(
    ("code", "tasks", "words"),
    [
        (script(loop="trainer.fit(model, train)"), ["evaluate"], "Call trainer.validate() before it"),
        (script("patching.update(update_fit_loop=False)"), ["train", "train"], "has reached max_epochs=2"),
        (script("del model.w; model.v = torch.nn.Linear(1, 1)"), ["evaluate"], "one has 'w', and the other 'v.weight'"),
        (script("options.update(devices=2, strategy='ddp')"), ["train"], "Run the script as a command"),
        (script("options.update(devices=2, strategy='ddp_spawn')"), ["train"], "Use strategy='ddp'"),
        (script("flare.patch(model)"), ["train"], "takes a Trainer of lightning or pytorch_lightning, not Line"),
        (script(SWA), ["train"], "cannot use StochasticWeightAveraging"),
    ],
    ids=["no validate", "no epochs left", "other names", "ranks in a thread", "spawn", "no trainer", "SWA"],
)
def test_a_mistake_is_named(site, code, tasks, words):
    site.load(code, tasks=ALL_TASKS)
    with pytest.raises(ccwf.Error) as raised:
        for task in tasks:
            site.run(w(0), task)
    assert words in str(raised.value)
