"""Exporting a stored run to a bundle."""

import logging

from dien_batch._errors import DienError
from dien_batch._storage import Location, PathLike
from dien_batch.onnx_export._graph import export_graph
from dien_batch.onnx_export._parity import measure_parity
from dien_batch.scoring._bundle import BundleManifest, write_bundle
from dien_batch.training._run import Run

_log = logging.getLogger(__name__)


def export(run: PathLike, output: PathLike, *, overwrite: bool = False) -> float:
    """Export a run to a bundle, as `dien-batch export` does.

    Returns:
        The largest difference found between ONNX Runtime and PyTorch.
    """
    folder = Location.parse(output)
    BundleManifest.check_destination(folder, overwrite)
    trained = Run.load(Location.parse(run))
    graph = export_graph(trained.model)

    parity = measure_parity(trained, graph)
    result = f"{parity.max_difference:.1e} over {len(parity.shapes)} shapes"
    if parity.max_difference > parity.tolerance:
        raise DienError(
            f"ONNX Runtime differs from PyTorch by {result}, more than {parity.tolerance:.0e}, "
            "so no bundle was written. Retrain if the run diverged; otherwise try the versions "
            "in constraints.txt."
        )
    _log.info("Largest difference from PyTorch: %s (tolerance %.0e).", result, parity.tolerance)
    write_bundle(folder, graph, trained.items, trained.columns, trained.max_history, parity)
    return parity.max_difference
