"""What each site runs: an ordinary Trainer, which `patch` ties to the job. Its arguments come from job.yaml."""

import argparse
import json
import zlib
from typing import Any

import torch
from rows import site_texts
from task import adapted_model, source
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

import ccwf.client.hf as federation

NO_LABEL = -100


def main(args: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(source(args.base))
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def examples(part: str) -> list[dict[str, Any]]:
        texts = [text + tokenizer.eos_token for text in site_texts(args.text, part)]
        tokens = [tokenizer(text, truncation=True, max_length=args.max_tokens) for text in texts]
        # Nothing predicts a text's first token. With a label, the trainer might count it in the mean of the loss.
        return [{**each, "labels": [NO_LABEL, *each["input_ids"][1:]]} for each in tokens]

    info = federation.system_info()
    trainer = Trainer(
        model=adapted_model(args.base, args.lora),
        train_dataset=examples("train"),
        eval_dataset=examples(args.split),
        data_collator=DataCollatorForSeq2Seq(tokenizer),  # which pads the labels so that the loss skips the padding
        args=TrainingArguments(
            output_dir=args.workdir,
            learning_rate=args.lr,
            num_train_epochs=args.epochs,
            per_device_train_batch_size=args.batch_size,
            per_device_eval_batch_size=1,  # so that eval_loss is the mean over the texts, however they are batched
            seed=zlib.crc32(f"{info['job_seed']} {info['site_name']}".encode()),
            use_cpu=not torch.accelerator.is_available(),
            save_strategy="no",  # the job keeps all that a recovery needs
            report_to="none",
            disable_tqdm=True,
        ),
    )
    federation.patch(trainer)
    while federation.is_running():  # each turn is one task, and the call that does not fit it does nothing
        trainer.train()
        trainer.evaluate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("--base", "--text", "--split", "--workdir"):
        parser.add_argument(name, required=True)
    for name in ("--max-tokens", "--batch-size"):
        parser.add_argument(name, type=int, required=True)
    for name in ("--lr", "--epochs"):
        parser.add_argument(name, type=float, required=True)
    parser.add_argument("--lora", type=json.loads, required=True)
    main(parser.parse_args())
