"""The click task: the probability of a label."""
