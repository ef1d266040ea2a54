name: digits-private
sites: 10
model: task:initial_model
executor: {module: task}
workflows:
  - {use: dp_sgd, epsilon: 3, delta: 1.0e-5, clip: 0.4, lr: 20, num_rounds: 30}
