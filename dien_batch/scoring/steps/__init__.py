"""The line of steps from histories to a scored table."""
