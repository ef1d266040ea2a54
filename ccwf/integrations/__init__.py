"""Other frameworks' formats. The rest of ccwf names none of them.

Each package here is one framework. The modules beside them give a job's values to TensorBoard and MLflow.
"""
