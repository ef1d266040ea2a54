name: heart-disease
sites: [cleveland, hungarian, switzerland, va]
seed: 0
wait_for_sites: 86400  # seconds for which a deployed job waits for sites that are away
model: task:initial_model
executor: {module: task}
params:
  lr: 0.02
  epochs: 1  # in each round
  batch_size: 32
  positive_weight: 3.0  # what a patient with the disease counts for in the loss; 1 is the benchmark's plain loss
  split: validation  # the records that score each round, and so choose the best
workflows:
  - use: swarm
    num_rounds: 20
    key_metric: auc
  - use: alone  # the baseline: each hospital on its own records only
    num_rounds: 20
    key_metric: auc
  - use: cross_site_eval
    params: {split: test}
