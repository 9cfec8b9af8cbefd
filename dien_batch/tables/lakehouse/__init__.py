"""Which Parquet files, rows and columns make one version of a Delta or Iceberg table."""
