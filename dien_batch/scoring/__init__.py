"""Scoring Arrow tables with a bundle, in one process."""
