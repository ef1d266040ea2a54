"""`ccwf.Training` and `ccwf.TrainingClient`: the base of workflows that train one model, and score and rank it."""
