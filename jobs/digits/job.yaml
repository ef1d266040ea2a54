name: digits
sites: 4
seed: 0
wait_for_sites: 86400  # seconds for which a deployed job waits for sites that are away
model: task:initial_model
executor: {module: task}
params:
  lr: 0.3
  epochs: 3  # in each round
  batch_size: 16
  hidden: 128
  noise: 0.4  # the standard deviation of the noise added to training images, whose pixels run from -1 to 1
  mix: 0.1  # the fraction of images dealt out regardless of their label; at 1, all sites are alike
  split: validation  # the images that score each round, and so choose the best
workflows:
  - use: swarm
    num_rounds: 30
    key_metric: accuracy
  - use: alone  # the baseline: each site on its own data only
    num_rounds: 30
    key_metric: accuracy
  - use: cross_site_eval
    params: {split: test}
