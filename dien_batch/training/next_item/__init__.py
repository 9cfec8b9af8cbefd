"""The next-item task: each event from the whole catalog."""
