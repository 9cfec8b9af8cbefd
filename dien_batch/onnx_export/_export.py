"""Exporting a stored run to a bundle."""

import copy
import logging
from dataclasses import replace

import numpy as np

from dien_batch._errors import DienError, explaining_os_errors
from dien_batch._storage import Location, PathLike
from dien_batch.manifests import SourceTable, Step
from dien_batch.onnx_export._fused import cut_graph
from dien_batch.onnx_export._graph import export_graph
from dien_batch.onnx_export._item_changes import check_item_changes
from dien_batch.output import writing_model
from dien_batch.runs import Network, Run, find_network, lifelike_inputs
from dien_batch.scoring import (
    TOLERANCES,
    BundleManifest,
    Graph,
    Parity,
    Precision,
    bundle_files,
    largest_difference,
    open_on_cpu,
)
from dien_batch.tables import KeyedTable, Table, TableLike, open_table

_log = logging.getLogger(__name__)


@explaining_os_errors
def export(
    run: PathLike,
    output: PathLike,
    *,
    items: PathLike | TableLike | None = None,
    precision: Precision = "fp32",
    network: Network | None = None,
    overwrite: bool = False,
) -> float:
    """Export a run to a bundle, as `dien-batch export` does.

    Args:
        network: the subclass of `dien_batch.nn.DIEN` that the run was trained with, if any.

    Returns:
        The largest difference found between ONNX Runtime and PyTorch.
    """
    if precision not in TOLERANCES:
        raise DienError(f"There is no precision {precision!r}. Choose fp32 or fp16.")
    table = None if items is None else open_table(items, "items")
    with writing_model(BundleManifest, Location.parse(output), overwrite, [table]) as writer:
        trained = Run.load(Location.parse(run), find_network(network))
        trained = _with_items(trained, table) if table else trained
        files, difference = _bundle_of(trained, precision, table)
        writer.publish(files)
    return difference


def _bundle_of(
    trained: Run, precision: Precision, items: Table | None
) -> tuple[dict[str, bytes], float]:
    """The bundle's files, and its largest difference from PyTorch."""
    graph = export_graph(trained.model, trained.encoders, precision)
    parity = _check_parity(trained, graph, precision)
    step = Step(
        command="export",
        made_from=trained.origin,
        tables={"items": SourceTable.of(items)} if items else {},
    )
    features = {field.spec.name: field.spec.kind for field in trained.catalog.fields[1:]}
    files = bundle_files(
        graph,
        cut_graph(trained.model, graph),
        trained.encoders,
        trained.probes(),
        trained.retriever(),
        trained.item_encoder(),
        precision=precision,
        parity=parity,
        latest_event=trained.latest_event,
        trained_on=trained.trained_on,
        provenance=trained.provenance.then(step).model_copy(update={"item_features": features}),
    )
    return files, parity.max_difference


def _check_parity(run: Run, graph: Graph, precision: Precision) -> Parity:
    """Compare every output with PyTorch's, on inputs from one step to more than `max_history`."""
    computes = [open_on_cpu(graph)]
    if precision == "fp16":
        # On a CPU, ONNX Runtime does most fp16 arithmetic in fp32. PyTorch rounds after every
        # operator, as a GPU does, so its error is measured too.
        computes.append(replace(run, model=copy.deepcopy(run.model).half()).compute)
    longest = run.encoders.spec.max_history
    shapes = [(1, 1, 1), (1, 2, 7), (64, longest, 1), (16, longest, 100), (3, longest + 7, 33)]
    rng, largest, tolerance = np.random.default_rng(0), 0.0, TOLERANCES[precision]
    for shape in shapes:  # of users, steps and candidates
        inputs = lifelike_inputs(run.encoders, shape, rng)
        for name in run.encoders.outputs:
            expected = run.compute(name, inputs)
            for compute in computes:
                largest = max(largest, largest_difference(compute(name, inputs), expected))

    result = f"{largest:.1e} over {len(shapes)} shapes"
    if largest > tolerance:
        fix = "Retrain if the run diverged; otherwise try the versions in constraints.txt."
        raise DienError(
            f"ONNX Runtime differs from PyTorch by {result}, more than {tolerance:.0e}, "
            f"so no bundle was written. {fix if precision == 'fp32' else 'Export it as fp32.'}"
        )
    _log.info("Largest difference from PyTorch: %s (tolerance %.0e).", result, tolerance)
    return Parity(max_difference=largest, tolerance=tolerance, shapes=shapes)


def _with_items(run: Run, source: Table) -> Run:
    """The run over a newer item table. It logs what that changes."""
    table = KeyedTable.of_items(source, run.config.columns, run.catalog.fields)
    grown = run.with_items(table)
    new = grown.catalog.items.size - run.catalog.items.size
    _log.info(f"{new:,} items are new since training.")
    if new and len(run.catalog.fields) == 1:
        _log.info(
            "The run has no item features, so only their counts tell new items apart. "
            "To describe them too, train with --items."
        )
    check_item_changes(run.catalog, grown.catalog, table)
    if retired := len(grown.encoders.retired):
        _log.info(
            f"{retired:,} of the model's items are not in the items table, so lists will leave "
            "them out. They stay in the bundle, since histories hold them."
        )
    return grown
