"""Reads single columns (ids, times, features and labels), whichever type their writer chose."""
