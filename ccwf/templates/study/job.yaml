name: study
table: "{data}"  # each site's data path is its CSV or Parquet file. If it is a folder, write "{data}/patients.csv"
wait_for_sites: 86400  # seconds for which a deployed job waits for sites that are away
workflows:
  - use: statistics  # describes every column, so it runs on any table
  #   by: treatment
  #   categorical: [complication, died]  # codes, to be counted and not averaged
  # - use: glm
  #   family: binomial  # or gaussian, or poisson
  #   outcome: complication  # 0 or 1; or a level, as in {complication: "yes"}
  #   predictors: [age, sex, treatment]
  # - use: cox
  #   time: days
  #   event: died  # 0 or 1; or a level, as in {status: dead}
  #   predictors: [age, sex, treatment]
  # - use: kaplan_meier
  #   time: days
  #   event: died
  #   by: treatment
