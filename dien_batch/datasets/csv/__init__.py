"""Converting CSV files to Parquet, in the steps that `_convert.py` runs.

1. `_records.py` splits text into records, each a list of values of any length.
2. `_rows.py` finds the header, and decides which records are rows.
3. `_types.py` infers each column's type from all of its values.
"""
