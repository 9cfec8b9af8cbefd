"""Launching the scoring job."""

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
from dien_batch.pipeline._pieces import serialize
from dien_batch.pipeline._plan import Plan
from dien_batch.pipeline._reads import list_reads
from dien_batch.pipeline._stages import AVAILABLE, READS, Job
from dien_batch.pipeline.runners import Runner
from dien_batch.pipeline.sinks import Sink, Staging, choose_sink
from dien_batch.scoring import Bundle, JobTables, Request, Summary
from dien_batch.tables import WORK, plain_table, table_location

# Beyond this, the local runner shuffles references to batches on disk, so memory stays flat.
_SPILL_BYTES = 64 << 20
_SHUFFLE = "shuffle"
_log = logging.getLogger(__name__)


def run_job(
    model: PathLike,
    request: Request,
    runner: Runner,
    job: JobOptions,
    started: float,
) -> Summary | None:
    """Check all that can be checked, then run the job. None if the launcher is not to wait."""
    tables = [
        getattr(request, role) for role in ("candidates", "for_users", *ListTables.model_fields)
    ]
    for place in (model, *tables, request.output):
        if place is not None:
            runner.require_reachable(table_location(place))
    folder = Location.parse(request.output)
    sink = choose_sink(folder, request.overwrite, job, runner.project)

    bundle = Bundle.load(Location.parse(model))
    shared_model = SharedModel(Location.parse(model), bundle.manifest, runner.hardware)
    engine = None
    if runner.is_in_this_process:  # its kernels compile on a core that has nothing else to do
        meanwhile = ThreadPoolExecutor(1)
        engine = meanwhile.submit(shared_model.acquire, bundle)
        meanwhile.shutdown(wait=False)  # so that a bad table is reported at once
    inputs, plan = _plan(bundle, request, runner, sink, job.buckets)
    if engine:
        engine.result()
    runner.install(sink.requirements())
    runner.fit_workers(bundle.nbytes)
    shared_model = replace(shared_model, hardware=runner.hardware)  # with its share of a card
    facts = bundle.in_a_summary() | {"tables": inputs.describe()}
    del bundle  # other processes load their own, and it may be large
    read = [Location.parse(model), *(file.location for x in inputs.by_user for file in x.files[:1])]
    runner.require_shared(read)

    staging = sink.staging(plan.fingerprint)
    with (
        runner.pipeline() as pipeline,
        sink.claimed(staging, is_published_elsewhere=not runner.is_on_this_machine),
        _spill_folder(staging, plan, runner) as spill_folder,
    ):
        staging.pin(plan.snapshots)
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
            facts=facts,
            on_disk=[x for x in read if not (x.origin or runner.is_on_this_machine)],
            has_available=inputs.available is not None,
        ).add_to(pipeline, runner.partitions(plan.buckets))
        parts = plan.buckets + plan.item_groups
        first_wave = runner.workers if runner.is_on_this_machine else parts  # a cluster may grow
        # Counting receipts works on any runner.
        with show_progress("Scoring", staging.finished_buckets, lambda: parts, first_wave):
            runner.run(pipeline)
    if not runner.waits:
        return None
    summary = sink.summary()
    if summary.get("attempt") != staging.attempt:
        staging.require()
        raise DienError(f"The job ended without publishing {folder}. See the runner's log.")
    return summary


def _plan(
    bundle: Bundle, request: Request, runner: Runner, sink: Sink, buckets: int | None
) -> tuple[JobTables, Plan]:
    """Over the tables as they are now; a rerun's, over the snapshots that the job began with."""

    def over(**paths: str) -> tuple[JobTables, Plan]:
        inputs = JobTables.open(bundle.encoders, request.model_copy(update=paths))
        sink.require_apart(inputs.tables)
        plan = Plan.make(bundle, inputs, request.options, runner.hardware, runner.workers, buckets)
        return inputs, plan.writing(sink.fit(plan.output_schemas["scored"]))

    latest, plan = over()
    fingerprint, pinned = Staging.pinned(sink.folder)
    moved = {
        role: then["path"]
        for role, now in plan.snapshots.items()
        if (then := pinned.get(role, now)) != now and then["source"] == now["source"]
    }
    with suppress(DienError):  # the snapshots may have expired
        if moved and (earlier := over(**moved))[1].fingerprint == fingerprint:
            _log.warning(
                f"Going on with {', '.join(moved.values())}, which the stopped job read. To read "
                f"the latest versions, delete {sink.folder / WORK}."
            )
            return earlier
    return latest, plan


@contextmanager
def _spill_folder(staging: Staging, plan: Plan, runner: Runner) -> Iterator[Location | None]:
    """If the job fails, its threads are stopped before their files go."""
    with ExitStack() as stack:
        folder: Location | None = staging.own / _SHUFFLE  # a rerun clears what a kill leaves there
        if not runner.spills(is_large=plan.nbytes > _SPILL_BYTES or plan.item_groups > 1):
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
                    (staging.own / _SHUFFLE).delete_folder()
            raise
