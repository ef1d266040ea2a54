name: huggingface
seed: 0
wait_for_sites: 86400  # seconds for which a deployed job waits for sites that are away
requires: [transformers, peft, accelerate]
model: task:initial_adapter
executor:
  script: train.py
  args: >-
    --base {base} --lora {lora} --text {text} --split {split} --max-tokens {max_tokens}
    --lr {lr} --epochs {epochs} --batch-size {batch_size} --workdir {workdir}
  tasks: [train, evaluate]
  env: {HF_HUB_DISABLE_TELEMETRY: "1", HF_HUB_DISABLE_PROGRESS_BARS: "1"}
params:
  base: distilbert/distilgpt2  # a causal language model on huggingface.co
  lora: {r: 8, lora_alpha: 16, lora_dropout: 0.05, target_modules: all-linear}  # arguments of peft's LoraConfig
  text: note  # the column to learn from
  split: validation  # the texts that score each round: a fifth of train.csv, which is not trained on
  max_tokens: 128  # of each text; the rest is cut off
  lr: 0.002  # at the start; it falls to 0 by the end of the last round
  epochs: 1  # in each round
  batch_size: 4
workflows:
  - use: swarm  # or cyclic, or fedavg
    num_rounds: 3
    key_metric: eval_loss
  - use: cross_site_eval  # scores the finished models, last and best, on test.csv
    params: {split: test}
    evaluatees: "@none"  # no site's own model is shown to the others
