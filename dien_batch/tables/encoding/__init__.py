"""Encodes histories and features as the arrays that the model takes."""
