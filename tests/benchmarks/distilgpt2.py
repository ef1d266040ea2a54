"""Fine-tune distilbert/distilgpt2 over three sites, and load the result back into transformers.

    pip install transformers
    python tests/benchmarks/distilgpt2.py

The text is Python's own language reference, as `help()` shows it. Each site trains on a third of four fifths of its
topics. The loss is measured here, on the remaining fifth, before and after. It takes about 4 GiB of memory.
"""

import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ccwf
import ccwf.client as flare

MODEL, SITES, ROUNDS, STEPS, TOKENS, HELD_OUT = "distilbert/distilgpt2", 3, 2, 2, 128, 8
JOB = f"""\
sites: {SITES}
model: tune:initial_model
executor: {{script: tune.py, args: site}}
workflows: [{{use: swarm, num_rounds: {ROUNDS}}}]
"""


def initial_model(ctx=None):
    return AutoModelForCausalLM.from_pretrained(MODEL)


def passages(texts):
    """Rows of TOKENS tokens, in a fixed random order."""
    ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL)("\n".join(texts), verbose=False).input_ids)
    rows = ids[: len(ids) // TOKENS * TOKENS].view(-1, 1, TOKENS)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def split():
    texts = sorted(set(topics.values()))
    return [text for index, text in enumerate(texts) if index % 5], texts[::5]


def site():
    torch.set_num_threads(1)
    index = flare.system_info()["sites"].index(flare.get_site_name())
    torch.manual_seed(index)
    rows, model = passages(split()[0][index::SITES]), initial_model().train()
    while flare.is_running():
        received = flare.receive()
        model.load_state_dict(received.params)
        received.params = None
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02)  # Adam's state would be two more models per site
        for row in rows[received.current_round * STEPS :][:STEPS]:
            model(row, labels=row).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        flare.send(flare.FLModel(params=model.state_dict(), meta={"NUM_STEPS_CURRENT_ROUND": STEPS}))


@torch.no_grad()
def held_out_loss(model):
    return sum(model.eval()(row, labels=row).loss.item() for row in passages(split()[1])[:HELD_OUT]) / HELD_OUT


def main():
    with tempfile.TemporaryDirectory() as temporary:
        job = Path(temporary, "distilgpt2")
        job.mkdir()
        (job / "job.yaml").write_text(JOB)
        (job / "tune.py").write_text(Path(__file__).read_text())
        began = time.perf_counter()
        result = ccwf.simulate(job, workspace=Path(temporary, "run"))
        print(f"{result.status} in {time.perf_counter() - began:.0f} s")
        assert result.error is None, result.error
        tuned = ccwf.to_torch(result.model("last"))
        model = initial_model()
        before, embeddings = held_out_loss(model), model.transformer.wte.weight.clone()
        assert torch.equal(tuned["lm_head.weight"], tuned["transformer.wte.weight"])
        model.load_state_dict(tuned)
        model.save_pretrained(Path(temporary, "tuned"))
        model = AutoModelForCausalLM.from_pretrained(Path(temporary, "tuned"))
        after = held_out_loss(model)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert not torch.equal(model.lm_head.weight, embeddings)
    print(f"{model.num_parameters():,} weights, embeddings tied; held-out loss {before:.3f} before, {after:.3f} after")
    assert after < before


if __name__ == "__main__":
    site() if sys.argv[1:] == ["site"] else main()
