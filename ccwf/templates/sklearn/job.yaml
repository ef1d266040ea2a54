name: sklearn
seed: 0
model: task:initial_model
executor: {module: task}
params:
  features: 16
  classes: 4
  lr: 0.005
  epochs: 1  # in each round
workflows:
  - use: swarm  # or cyclic, or fedavg
    num_rounds: 10
    key_metric: accuracy
