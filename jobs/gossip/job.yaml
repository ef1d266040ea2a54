name: gossip
sites: 4
seed: 0
wait_for_sites: 86400  # seconds for which a deployed job waits for sites that are away
model: task:initial_model
executor: {module: task}
params:
  lr: 0.05
  steps: 2  # of gradient descent, in each round
workflows:
  - use: gossip:Gossip
    name: gossip
    num_rounds: 30
