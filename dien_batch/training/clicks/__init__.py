"""The click tasks: the probability of a label."""
