"""Accounting: what became of every row, and whether the result may be published.

A job fills `Counts`. `_measures.py` turns those into one `Measure` for each of the `CHECKS`, and
refuses the result if a measure is over its limit.
"""
