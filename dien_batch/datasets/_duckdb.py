"""DuckDB does what Arrow cannot: stream JSON of mixed types, and parse dates strictly."""

from functools import cache

import duckdb


@cache
def database() -> duckdb.DuckDBPyConnection:
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    connection = duckdb.connect(config={**offline})
    return connection.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
