name: pytorch-cnn
sites: 4
seed: 0
wait_for_sites: 86400  # seconds for which a deployed job waits for sites that are away
model: net:initial_model
executor:
  script: train.py
  args: --lr {lr} --epochs {epochs} --batch-size {batch_size} --split {split}
  tasks: [train, evaluate]
stateless: true  # train.py makes its optimizer anew in each round, so it may restart at any time
params:
  lr: 0.05
  epochs: 2  # in each round
  batch_size: 32
  split: validation  # the images that score each round, and so choose the best
workflows:
  - use: swarm
    num_rounds: 8
    key_metric: accuracy
  - use: cross_site_eval
    params: {split: test}  # train.py is started again with this
