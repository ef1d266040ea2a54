name: scaffold
sites: 4
seed: 0
wait_for_sites: 86400  # seconds for which a deployed job waits for sites that are away
model: task:initial_model
executor: {module: task}
params:
  lr: 0.02
  steps: 20  # of gradient descent, in each round
workflows:
  - use: scaffold:Scaffold
    name: scaffold
    num_rounds: 30
    key_metric: mse
    min_clients: 2  # so that it goes on without a lost site
