name: lung-survival
sites: [inst-1, inst-2, inst-3, inst-4, inst-5, inst-6, inst-7, inst-10, inst-11,
        inst-12, inst-13, inst-15, inst-16, inst-21, inst-22, inst-26, inst-32, inst-33]
table: "{data}/{site}.csv"
wait_for_sites: 86400  # seconds for which a deployed job waits for sites that are away
workflows:
  - use: statistics
    columns: [age, ecog, karnofsky, calories, weight_loss, status]
    by: sex
    categorical: {sex: [male, female]}  # the first level is the reference
  - use: glm
    name: weight_loss
    family: gaussian
    outcome: weight_loss
    predictors: [age, sex, ecog]
    categorical: {sex: [male, female]}
  - use: cox
    time: days
    event: {status: dead}
    predictors: [age, sex, ecog, weight_loss]
    categorical: {sex: [male, female]}
  - use: kaplan_meier
    time: days
    event: {status: dead}
    by: sex
    categorical: {sex: [male, female]}
