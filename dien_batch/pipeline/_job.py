"""Launching the scoring job."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dien_batch._errors import DienError
from dien_batch._storage import Location, PathLike
from dien_batch._terminal import show_progress
from dien_batch.options import ListTables
from dien_batch.pipeline._buckets import SharedModel
from dien_batch.pipeline._plan import Plan
from dien_batch.pipeline._reads import list_reads
from dien_batch.pipeline._shuffle import serialize
from dien_batch.pipeline._stages import AVAILABLE, READS, Job
from dien_batch.pipeline.runners import Runner
from dien_batch.pipeline.sinks import Sink, Staging, choose_sink
from dien_batch.scoring import Bundle, JobTables, Request, Summary
from dien_batch.tables import plain_table

# Beyond this, the local runner shuffles references to batches on disk, so memory stays flat.
_SPILL_BYTES = 64 << 20
_SHUFFLE = "shuffle"


def run_job(
    model: PathLike,
    request: Request,
    runner: Runner,
    bigquery_table: str | None,
    buckets: int | None,
    started: float,
) -> Summary | None:
    """Check all that can be checked, then run the job. None if the launcher is not to wait."""
    tables = [getattr(request, role) for role in ("candidates", *ListTables.model_fields)]
    for place in (model, *tables, request.output):
        if place is not None:
            runner.require_reachable(Location.parse(place))
    folder = Location.parse(request.output)
    sink = choose_sink(folder, request.overwrite, bigquery_table, runner.project)

    bundle = Bundle.load(Location.parse(model))
    inputs = JobTables.open(bundle.encoders, request)
    for table in inputs.tables:
        if table.holds(folder):
            raise DienError(f"{folder} overlaps the {table.role} table. Choose another --output.")
    plan = Plan.make(bundle, inputs, request.options, runner.hardware, runner.workers, buckets)
    plan = sink.fit(plan)
    runner.fit_workers(bundle.nbytes)
    shared_model = SharedModel(Location.parse(model), bundle.manifest, runner.hardware)
    del bundle  # workers load their own, and it may be large
    if runner.is_in_this_process and runner.hardware.requires_gpu:
        shared_model.acquire()
    runner.require_shared(
        [Location.parse(model), *(table.files[0].location for table in inputs.by_user)]
    )

    with (
        runner.pipeline() as pipeline,
        claimed(sink, plan.fingerprint, runner.is_on_this_machine) as staging,
        _spill_folder(staging, plan, runner) as spill_folder,
    ):
        (staging.own / READS).write_bytes(list_reads(inputs))
        runner.require_shared([staging.own / READS])
        if inputs.available:
            (staging.own / AVAILABLE).write_bytes(serialize(plain_table(inputs.available.read())))
        Job(
            model=shared_model,
            columns=inputs.columns,
            options=request.options,
            buckets=plan.buckets,
            item_groups=plan.item_groups,
            plan=plan,
            sink=sink,
            staging=staging,
            spill_folder=spill_folder,
            started=started,
            has_available=inputs.available is not None,
        ).add_to(pipeline, runner.partitions(plan.buckets))
        parts = plan.buckets + plan.item_groups
        # Counting receipts works on any runner.
        with show_progress("Scoring", lambda: staging.finished_buckets() / parts):
            runner.run(pipeline)
    if not runner.waits:
        return None
    summary = sink.summary()
    if summary.get("attempt") != staging.attempt:
        staging.require_claim()
        raise DienError(f"The job ended without publishing {folder}. See the runner's log.")
    return summary


@contextmanager
def claimed(sink: Sink, fingerprint: str, is_on_this_machine: bool) -> Iterator[Staging]:
    """Hold the output for this job. However the job ends, leave a whole table there."""
    staging = sink.check(fingerprint)
    staging.claim()
    try:
        sink.repair(staging)
        yield staging
    except BaseException as error:
        staging.writers.stop()
        is_failure = isinstance(error, DienError | OSError)
        if not (is_failure or is_on_this_machine):
            raise  # such as Ctrl-C, while the workers go on
        with suppress(OSError):
            (staging.own / _SHUFFLE).delete_folder()
        sink.repair(staging)
        # For a worker that dies just after publishing, Dask repeats steps whose files are gone.
        if is_failure and sink.has_published(staging):
            staging.clear()
            return
        if staging.claimant() is None:
            staging.clear()  # of what this job staged after a later one had ended
        if is_failure:
            staging.require_claim()  # if a later job took over, that is the cause to report
        raise


@contextmanager
def _spill_folder(staging: Staging, plan: Plan, runner: Runner) -> Iterator[Location | None]:
    if not runner.spills(is_large=plan.nbytes > _SPILL_BYTES or plan.item_groups > 1):
        yield None
    elif staging.folder.origin and runner.is_on_this_machine:
        with tempfile.TemporaryDirectory(prefix="dien-batch-") as folder:
            try:
                yield Location.parse(folder)
            finally:
                staging.writers.stop()
    else:
        yield staging.own / _SHUFFLE  # where a rerun clears what a killed job left
