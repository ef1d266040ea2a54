name: workflow
seed: 0
wait_for_sites: 86400  # seconds for which a deployed job waits for sites that are away
model: task:initial_model
executor: {module: task}
weights: {buffers: [moments]}  # the features' scaling, which a strategy must only average
params:
  features: [age, pressure, cholesterol]  # columns of numbers, in any unit
  label: ill  # the column to predict
  classes: [0, 1]  # its values, as numbers or text
  split: validation  # the rows that score each round: a fifth of train.csv, which is not trained on
  lr: 0.1
  steps: 5  # of gradient descent, in each round
workflows:
  - use: workflow:Committee
    name: committee
    num_rounds: 10
    key_metric: accuracy  # picks the `best` model
    size: 3  # the sites that train in each round
  - use: cross_site_eval  # scores the finished model on test.csv
    params: {split: test}
    evaluatees: "@none"  # no site's own model is shown to the others
