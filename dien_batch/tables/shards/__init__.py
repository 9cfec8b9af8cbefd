"""A log that is larger than memory: in files that are mapped, and worked on a shard at a time."""
