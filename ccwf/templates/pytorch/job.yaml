name: pytorch
seed: 0
model: task:initial_model
executor: {module: task}
params:
  features: 16
  classes: 4
  center: [0]  # each feature becomes (value - center) / scale; give one number for all, or one for each
  scale: [1]
  make_up_data: true  # at a site that has none; turn it off once you have real data
  hidden: 32
  lr: 0.1
  epochs: 1  # in each round
  batch_size: 32
workflows:
  - use: swarm  # or cyclic, or fedavg
    num_rounds: 10
    key_metric: accuracy
