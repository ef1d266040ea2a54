name: sample
sites: [north, south]
seed: 7
model: task:initial_model
executor: {module: task}
params: {stop: none}
workflows:
  - {use: swarm, num_rounds: 4, key_metric: earliness, strategy: {use: fedavgm, momentum: 0.5}}
  - {use: cross_site_eval}
