"""A site's tables, in CSV or Parquet files. `settings` and `site` are quick to import; the rest imports pandas."""
