"""The next-item task.

The network learns from batches of whole sequences (`_sequences.py`, `_loss.py`). Then a scoring job
is replayed (`_held_out.py`) for some queries (`_queries.py`), which gives their candidates and
features (`_pools.py`). The ranker is fitted to those (`_ranking.py`).
"""
