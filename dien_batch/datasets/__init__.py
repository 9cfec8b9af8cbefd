"""Tables to try the product on: generated ones, and public data sets that users bring."""

from dien_batch.datasets._amazon import amazon_tables
from dien_batch.datasets._atomic import AtomicDataset
from dien_batch.datasets._folder import Tables, write_tables
from dien_batch.datasets._json import convert_json
from dien_batch.datasets._movielens import movielens_tables
from dien_batch.datasets._paper_protocol import one_target_each
from dien_batch.datasets._synthetic import drifting_interests
from dien_batch.datasets.csv._convert import convert_csv
from dien_batch.datasets.csv._rows import Layout
from dien_batch.datasets.csv._types import Spelling
