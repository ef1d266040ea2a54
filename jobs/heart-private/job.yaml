name: heart-private
sites: [cleveland, hungarian, switzerland, va]
seed: 0  # decides which records are held out. The noise does not follow it
wait_for_sites: 86400  # seconds for which a deployed job waits for sites that are away
model: task:initial_model
executor: {module: task}
workflows:
  - use: dp_sgd
    epsilon: 3  # for all rounds together
    delta: 1.0e-5
    unit: row  # the files have no ids, and one row for each patient
    clip: 2
    lr: 0.27
    num_rounds: 30
