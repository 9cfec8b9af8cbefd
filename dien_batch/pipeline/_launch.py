"""Launching the scoring job: check what can be checked, claim the output, run the pipeline."""

import logging
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from dien_batch._errors import DienError
from dien_batch._storage import Location, PathLike
from dien_batch._terminal import show_progress
from dien_batch.options import JobOptions, ListTables
from dien_batch.pipeline._buckets import SharedModel
from dien_batch.pipeline._job import AVAILABLE_FILE, READS_FILE, Job, build_pipeline
from dien_batch.pipeline._pieces import serialize
from dien_batch.pipeline._plan import READS, Plan, list_reads
from dien_batch.pipeline._shuffle import Shuffle
from dien_batch.pipeline.runners import Runner
from dien_batch.pipeline.sinks import Sink, Staging, choose_sink
from dien_batch.scoring import Bundle, JobTables, Request, Summary
from dien_batch.tables import WORK, plain_table, table_location

# With more input than this, the local runner spills the shuffle to disk, so memory stays flat.
_SPILL_BYTES = 64 << 20
# A spill of up to this size stays in the page cache, so compressing it would only cost time.
_CACHED_BYTES = 1 << 30
_log = logging.getLogger(__name__)


def run_job(
    model: PathLike, request: Request, runner: Runner, options: JobOptions, started: float
) -> Summary | None:
    """Returns the published summary, or None if Beam was told not to wait for the job."""
    roles = "candidates", "for_users", *ListTables.model_fields, "output"
    for place in (model, *(getattr(request, role) for role in roles)):
        if place is not None:
            runner.require_reachable(table_location(place))
    output, model_folder = Location.parse(request.output), Location.parse(model)
    sink = choose_sink(output, request.overwrite, options, runner.project)

    bundle = Bundle.load(model_folder)
    shared_model = SharedModel(model_folder, bundle.manifest, runner.hardware)
    engine = None
    if runner.is_in_this_process:  # the kernels compile on an idle core while the job is planned
        background = ThreadPoolExecutor(1)
        engine = background.submit(shared_model.acquire, bundle)
        background.shutdown(wait=False)  # so that a bad table is reported at once
    inputs, plan = _make_plan(bundle, request, runner, sink, options.buckets)
    if engine:
        engine.result()
    runner.prepare_workers(sink.requirements(), bundle.nbytes)
    del bundle  # other processes load their own, and it may be large
    to_read = [model_folder, *(x.location for table in inputs.by_user for x in table.files[:1])]
    runner.require_shared(to_read)

    staging = sink.staging(plan.fingerprint)
    with (
        runner.pipeline() as pipeline,
        sink.claimed(staging, is_published_elsewhere=not runner.is_on_this_machine),
        _spill_folder(staging, plan, runner) as spill_folder,
    ):
        staging.pin(plan.snapshots)
        (staging.own / READS_FILE).write_bytes(READS.dump_json(list_reads(inputs)))
        runner.require_shared([staging.own / READS_FILE])
        if inputs.available:
            available = serialize(plain_table(inputs.available.read()))
            (staging.own / AVAILABLE_FILE).write_bytes(available)
        is_cached = spill_folder and not spill_folder.origin and plan.nbytes <= _CACHED_BYTES
        job = Job(
            model=replace(shared_model, hardware=runner.hardware),  # now with its share of a GPU
            plan=plan,
            by_user=Shuffle(plan.buckets, not is_cached, spill_folder, staging.attempt),
            by_item=Shuffle(plan.item_buckets, True, spill_folder, staging.attempt),
            sink=sink,
            staging=staging,
            started=started,
            local_inputs=[x for x in to_read if not (x.origin or runner.is_on_this_machine)],
        )
        build_pipeline(pipeline, job, runner.partitions(plan.buckets))
        parts = plan.buckets + plan.item_buckets
        first_wave = runner.workers if runner.is_on_this_machine else parts  # a cluster may grow
        # Progress is the number of staged receipts, which can be counted on any runner.
        with show_progress("Scoring", staging.finished_buckets, lambda: parts, first_wave):
            runner.run(pipeline)
    if not runner.waits:
        return None
    summary = sink.summary()
    if summary.get("attempt") != staging.attempt:
        staging.require()
        raise DienError(f"The job ended without publishing {output}. See the runner's log.")
    return summary


def _make_plan(
    bundle: Bundle, request: Request, runner: Runner, sink: Sink, buckets: int | None
) -> tuple[JobTables, Plan]:
    """A rerun reads the Delta and Iceberg snapshots that the stopped job began with."""

    def plan_with(**paths: str) -> tuple[JobTables, Plan]:
        inputs = JobTables.open(bundle.encoders, request.model_copy(update=paths))
        sink.require_apart(inputs.tables)
        plan = Plan.make(bundle, inputs, request.options, runner.hardware, runner.workers, buckets)
        return inputs, plan.with_output_schema(sink.fit(plan.output_schemas["scored"]))

    inputs, plan = plan_with()
    fingerprint, pinned = Staging.pinned(sink.folder)
    earlier_paths = {
        role: then["path"]
        for role, now in plan.snapshots.items()
        if (then := pinned.get(role, now)) != now and then["source"] == now["source"]
    }
    with suppress(DienError):  # the snapshots may have expired
        if earlier_paths and (earlier := plan_with(**earlier_paths))[1].fingerprint == fingerprint:
            _log.warning(
                f"Going on with {', '.join(earlier_paths.values())}, which the stopped job read. "
                f"To read the latest versions, delete {sink.folder / WORK}."
            )
            return earlier
    return inputs, plan


@contextmanager
def _spill_folder(staging: Staging, plan: Plan, runner: Runner) -> Iterator[Location | None]:
    """Where the shuffle spills, if it does. After a failure, threads stop before their files go."""
    staged = staging.own / "shuffle"  # a rerun clears what a killed job leaves there
    with ExitStack() as stack:
        folder: Location | None = staged
        if not runner.spills(is_large=plan.nbytes > _SPILL_BYTES or plan.item_buckets > 1):
            folder = None
        elif staging.folder.origin and runner.is_on_this_machine:
            local = tempfile.TemporaryDirectory(prefix="dien-batch-")
            folder = Location.parse(stack.enter_context(local))
        try:
            yield folder
        except BaseException as error:
            staging.writers.stop()
            if runner.is_on_this_machine or isinstance(error, DienError | OSError):
                with suppress(OSError):
                    staged.delete_folder()
            raise
