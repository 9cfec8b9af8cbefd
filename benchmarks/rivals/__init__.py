"""What a team could use instead of dien-batch. Their packages are imported only when needed."""
