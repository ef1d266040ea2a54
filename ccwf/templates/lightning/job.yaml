name: lightning
seed: 0
wait_for_sites: 86400  # seconds for which a deployed job waits for sites that are away
requires: [lightning]
model: task:initial_model
executor:
  script: train.py
  args: "{epochs} {lr}"  # the script starts again for a workflow whose params change these
  tasks: [train, evaluate]
  tensors: numpy
params:
  features: [age, pressure, cholesterol]  # columns of numbers, in any unit
  label: ill  # the column to predict
  classes: [0, 1]  # its values, as numbers or text
  split: validation  # the rows that score each round: a fifth of train.csv, which is not trained on
  hidden: 32
  lr: 0.01
  lr_decay: 0.9  # with each epoch, across the rounds
  epochs: 1  # in each round
  batch_size: 32
workflows:
  - use: swarm  # or cyclic, or fedavg
    num_rounds: 10
    key_metric: accuracy
  - use: cross_site_eval  # scores the finished models, last and best, on test.csv
    params: {split: test}
    evaluatees: "@none"  # no site's own model is shown to the others
