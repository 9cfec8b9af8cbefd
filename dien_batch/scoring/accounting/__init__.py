"""What became of every row, and whether the result may be published."""
