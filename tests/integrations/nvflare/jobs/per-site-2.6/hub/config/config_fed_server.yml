format_version: 2
plan: {rounds: 2}
workflows:
  - id: ring
    name: CyclicServerController
    args:
      num_rounds: ${plan.rounds}
      starting_client: rome
