"""Converting CSV, JSON, public data sets and generated data to the tables that commands read."""

from dien_batch.datasets._amazon import amazon_tables, one_target_each
from dien_batch.datasets._atomic import AtomicDataset
from dien_batch.datasets._folder import write_tables
from dien_batch.datasets._json import convert_json
from dien_batch.datasets._movielens import movielens_tables
from dien_batch.datasets._synthetic import drifting_interests
from dien_batch.datasets.csv._convert import convert_csv
