name: numpy
seed: 0
model: task:initial_model
executor: {module: task}
params:
  features: 16
  classes: 4
  lr: 0.1
  steps: 5  # of gradient descent, in each round
workflows:
  - use: swarm  # or cyclic, or fedavg
    num_rounds: 10
    key_metric: accuracy
