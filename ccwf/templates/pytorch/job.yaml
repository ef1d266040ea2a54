name: pytorch
seed: 0
model: task:initial_model
executor: {module: task}
weights: {buffers: [moments]}  # the features' scaling, which a strategy must only average
params:
  features: [age, pressure, cholesterol]  # columns of numbers, in any unit
  label: ill  # the column to predict
  classes: [0, 1]  # its values, as numbers or text
  hidden: 32
  lr: 0.1
  epochs: 1  # in each round
  batch_size: 32
workflows:
  - use: swarm  # or cyclic, or fedavg
    num_rounds: 10
    key_metric: accuracy
