"""The ways to run a model over rows."""
