"""CSV files as Parquet: from files to records, to a table of text, to typed columns."""
