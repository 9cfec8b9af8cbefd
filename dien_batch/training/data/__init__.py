"""From the user's tables to batches. `Dataset.read` runs steps 2 to 6. One event's way:

1. `_sources.py` opens the events table, and selects the columns that the config asks for.
2. `_reading.py` sorts it by user and time into `ShardedHistories`, whose columns are mapped files.
   From here on an event is a position in those flat columns, and a history is a range of positions.
3. `_samples.py` makes it a sample: its item is the target, and the user's earlier events are the
   history. With `--samples`, that table's rows are the samples, and events are only history.
4. `_splits.py` puts the sample's number into `Dataset.training` or `Dataset.validation`.
5. `_vocabularies.py` numbers the items and the features' values that training will see.
6. `_rows.py` encodes the sample with those numbers, as one of `Dataset.rows`.
7. The task draws rows and turns them into tensors: `next_item/_sequences.py` for the next item,
   `clicks/_examples.py` for labelled samples, and `_batches.py` for the paper's drawn negatives.

Every array that is as long as the log is written to a `Scratch`, and read in `parts` or `slices`.
"""
