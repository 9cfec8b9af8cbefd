"""From the user's tables to batches. `Dataset.read` runs steps 2 to 6. One event's way:

1. `_sources.py` opens the events table, and selects the columns that the config asks for.
2. `_reading.py` calls `ShardedHistories.of_table`, which splits the log by user
   (`tables/shards/_sorting.py`), sorts each shard by time (`Histories.of`) and maps it from disk.
   From here on an event is a position in those flat columns, and a history is a range of positions.
3. `_samples.py` makes it a sample: its item is the target, and the user's earlier events are the
   history. With `--samples`, that table's rows are the samples, and events are only history.
4. `_splits.py` puts the sample's number into `Dataset.training` or `Dataset.validation`. An event
   over the daily caps goes to neither. A task's `last_pass` may later train on the validation too.
5. `_vocabularies.py` numbers the items and the features' values that training will see.
6. `_rows.py` encodes the sample with those numbers, as one of `Dataset.rows`.
7. The task's `batches` turns rows into tensors. By default that is `NextItem.batches`
   (`next_item/_task.py`), whose `SequenceSampler` makes a `SequenceBatch`. In it the event is a
   target once, and then a step of history. These batches have no signals: only the ranker reads
   those (`next_item/_pools.py`). Labelled samples go through `clicks/_examples.py`, and the
   paper's drawn negatives through `_batches.py`.

Every array that is as long as the log is written to a `Scratch`, and read in `parts` or `slices`.
"""
