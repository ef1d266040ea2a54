"""A site's tables, in CSV or Parquet files. `cells`, `columns` and `reader` import pandas, which is slow."""
