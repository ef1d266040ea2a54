name: workflow
seed: 0
model: task:initial_model
executor: {module: task}
params:
  features: 16
  classes: 4
  lr: 0.1
  steps: 5  # of gradient descent, in each round
workflows:
  - use: workflow:Committee
    name: committee
    num_rounds: 10
    size: 3  # the sites that train in each round
