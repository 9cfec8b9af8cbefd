"""What `export` stores for scoring."""
