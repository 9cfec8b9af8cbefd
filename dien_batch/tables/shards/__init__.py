"""Keeps a log that is larger than memory in mapped files, and works on a shard at a time."""
