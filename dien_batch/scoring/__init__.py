"""Scoring Arrow tables with a bundle, in one process."""

from dien_batch.manifests import BundleManifest, Parity, Precision
from dien_batch.options import Limits, Options, Request
from dien_batch.scoring._job_tables import (
    JobTables,
    open_available,
    open_users,
)
from dien_batch.scoring._predict import predict_files
from dien_batch.scoring._scorer import Scorer, Scores
from dien_batch.scoring.accounting._checks import Measure, check_inputs
from dien_batch.scoring.accounting._comparison import compare_log, count_log, count_mix, event_mix
from dien_batch.scoring.accounting._counts import DROPPED, Counts
from dien_batch.scoring.accounting._measures import (
    check_call,
    check_counts,
    skipped_events,
    unknown_values,
)
from dien_batch.scoring.accounting._summary import Summary, make_summary
from dien_batch.scoring.bundle._bundle import (
    TOLERANCES,
    Bundle,
    bundle_files,
)
from dien_batch.scoring.bundle._graph import (
    INTEREST_PART,
    MODEL,
    TABLE_PREFIX,
    WHOLE_PART,
    Graph,
    cut_part,
)
from dien_batch.scoring.bundle._item_encoder import ItemEncoder
from dien_batch.scoring.bundle._kernel_parts import Fused, FusedSettings
from dien_batch.scoring.bundle._probes import Compute, Probes, largest_difference
from dien_batch.scoring.engines._base import DryRunEngine, Engine
from dien_batch.scoring.engines._choice import open_engine
from dien_batch.scoring.engines._devices import (
    Device,
    EngineChoice,
    Hardware,
    cpu_cores,
    gpu_count,
    open_on_cpu,
    open_session,
)
from dien_batch.scoring.related._lists import RelatedLists
from dien_batch.scoring.rules._available import Available
from dien_batch.scoring.rules._item_features import available_with_model_features
from dien_batch.scoring.steps._candidates import check_catalog, in_groups, retrieves, users_by_store
from dien_batch.scoring.steps._cohort import Cohort, history_layout, read_as_of
from dien_batch.scoring.steps._line import Outcome, make_lists, score_cohort
from dien_batch.scoring.steps._rules import query_for
from dien_batch.scoring.steps._score import activity
from dien_batch.scoring.steps._select import list_numbers, merge_audiences
from dien_batch.scoring.steps._vectors import item_vectors
