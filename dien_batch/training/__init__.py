"""From an event log to a stored run, and the metrics that judge one."""
