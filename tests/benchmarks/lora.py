"""The bytes that a round moves when three sites train distilbert/distilgpt2 with LoRA.

    python -m tests.benchmarks.lora

It runs the template `huggingface` on its invented texts, with the adapter as the job's model and then with the whole
model. It needs the extra `frameworks`, and about 6 GiB of memory.
"""

import tempfile
from pathlib import Path

from tests.end_to_end.harness import run
from tests.frameworks.huggingface.traffic import measure, size

SITES = ["north", "south", "west"]
WHOLE_MODEL = """

def whole_model(ctx):
    torch.manual_seed(ctx.job_seed)
    return adapted_model(ctx.params["base"], ctx.params["lora"])
"""


def write_job(folder, function):
    run("new", folder, "--template", "huggingface")
    with (folder / "task.py").open("a") as file:
        file.write(WHOLE_MODEL)
    settings = folder / "job.yaml"
    settings.write_text(settings.read_text().replace("task:initial_adapter", f"task:{function}"))
    return folder


def main():
    for function in ("initial_adapter", "whole_model"):
        with tempfile.TemporaryDirectory() as temporary:
            job = measure(write_job(Path(temporary, "job"), function), SITES, workspace=Path(temporary, "run"))
            model = job.result.model("last")
            adapter = size({name: tensor for name, tensor in model.items() if ".lora_" in name})
            per_round = job.bytes_per_round(first_model=size(model))
            losses = [f"{round['metrics']['eval_loss']:.4f}" for round in job.result.workflows[0]["rounds"]]
            print(
                f"{function}: the first model has {size(model):,} bytes and the adapter {adapter:,}. "
                f"A round moved {per_round:,.0f}, {per_round / job.least_per_round(adapter):.3f} times the least, "
                f"and the whole job {job.sent:,}. The rounds' losses were {', '.join(losses)}"
            )


if __name__ == "__main__":
    main()
