"""The template as `ccwf new` writes it: distilbert/distilgpt2 with LoRA, on CSV files at three sites."""

import itertools
import re
import sys

import pandas as pd
import pytest
import torch
from transformers import AutoTokenizer

from tests.end_to_end.harness import run
from tests.frameworks.huggingface.traffic import measure, size

SITES = ["north", "south", "west"]
NOTES = [
    f"Bed {bed}: {state}, review {when}."
    for when, state, bed in itertools.product(
        ["tonight", "tomorrow", "on Friday"], ["stable", "feverish", "asleep", "in pain"], [2, 5, 7]
    )
]


def write_tables(data):
    """Each site has 10 notes of its own in train.csv, and 1 or 2 others in test.csv. Returns the latter."""
    held_out = {}
    for number, site in enumerate(SITES):
        notes = NOTES[number :: len(SITES)]
        held_out[site] = notes[10 : 11 + number]
        (data / site).mkdir(parents=True)
        for part, texts in (("train", notes[:10]), ("test", held_out[site])):
            table = pd.DataFrame({"ward": 4, "Note": [*texts, None]})
            table.to_csv(data / site / f"{part}.csv", index=False)
    return held_out


@torch.no_grad()
def mean_loss(model, tokenizer, texts):
    ids = [tokenizer(text + tokenizer.eos_token, return_tensors="pt").input_ids for text in texts]
    return sum(model(input_ids=each, labels=each).loss.item() for each in ids) / len(ids)


@pytest.mark.timeout(600)
def test_the_adapter_learns_travels_alone_and_loads_into_peft_as_the_readme_shows(tmp_path, monkeypatch):
    held_out = write_tables(tmp_path / "data")
    run("new", tmp_path / "notes", "--template", "huggingface")
    monkeypatch.chdir(tmp_path / "notes")
    job = measure(".", SITES, data=tmp_path / "data" / "{site}")
    assert job.result.warnings == []

    adapter = size(job.result.model("best"))
    ratio = job.bytes_per_round(first_model=adapter) / job.least_per_round(adapter)
    print(f"an adapter has {adapter:,} bytes, and a round moved {ratio:.3f} times the least")
    assert 1 <= ratio <= 1.2

    monkeypatch.syspath_prepend(tmp_path / "notes")
    monkeypatch.delitem(sys.modules, "task", raising=False)
    [recipe] = re.findall(r"(?s)```python\n(.*?)```", (tmp_path / "notes" / "README.md").read_text())
    names = {}
    exec(recipe, names)
    del sys.modules["task"]
    model = names["model"].eval()
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    for site, texts in held_out.items():
        reported = job.result.workflows[-1]["evaluations"][site]["best"]
        loss = mean_loss(model, tokenizer, texts)
        with model.disable_adapter():
            before = mean_loss(model, tokenizer, texts)
        print(f"{site}: the held-out loss fell from {before:.3f} to {loss:.3f}")
        assert (reported["examples"], reported["metrics"]) == (len(texts), {"eval_loss": pytest.approx(loss, rel=1e-4)})
        assert loss < 0.9 * before
