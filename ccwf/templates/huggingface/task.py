"""A pretrained language model with a LoRA adapter. The job's model is the adapter alone."""

import os
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM

import ccwf


def source(base: str) -> str:
    """Where this site gets the pretrained model: the folder that its owner has named, or else huggingface.co."""
    return os.environ.get("BASE_MODEL_FOLDER") or base


def adapted_model(base: str, lora: dict[str, Any]) -> Any:
    pretrained = AutoModelForCausalLM.from_pretrained(source(base))
    return get_peft_model(pretrained, LoraConfig(task_type="CAUSAL_LM", **lora))


def initial_adapter(ctx: ccwf.Context) -> ccwf.Weights:
    torch.manual_seed(ctx.job_seed)
    model = adapted_model(ctx.params["base"], ctx.params["lora"])
    return dict(get_peft_model_state_dict(model, save_embedding_layers=False))
