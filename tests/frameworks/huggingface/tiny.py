"""A language model of a few thousand random weights, with dropout, and a trainer for it. Test jobs import this file."""

import tempfile

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


# A test and its script may share a process, so these two leave the random generator as it was.
@torch.random.fork_rng()
def model(seed=0, width=8):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 20, "n_positions": 6, "n_embd": width, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


@torch.random.fork_rng()
def adapted(seed=0, width=8):
    torch.manual_seed(seed)
    config = LoraConfig(r=2, lora_dropout=0.1, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return get_peft_model(model(seed, width), config)


def first_model(ctx=None):
    return model(seed=1).state_dict()


def first_adapter(ctx=None):
    return get_peft_model_state_dict(adapted(seed=1))


def rows(count, seed=0):
    ids = torch.randint(20, (count, 6), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in ids]


def trainer(network=None, *, train=None, test=None, others=None, **arguments):
    """`others` are arguments of the Trainer, and the rest are TrainingArguments. An epoch has 5 steps."""
    defaults = {
        "output_dir": tempfile.gettempdir(),  # nothing is saved there
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "disable_tqdm": True,
        "learning_rate": 0.01,
        "per_device_train_batch_size": 2,
        "num_train_epochs": 1,
    }
    others = others or {}
    return Trainer(
        model=None if "model_init" in others else network or model(),
        args=TrainingArguments(**defaults | arguments),
        train_dataset=rows(9) if train is None else train,
        eval_dataset=rows(3, seed=1) if test is None else test,
        **others,
    )
