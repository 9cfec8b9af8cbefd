"""`export_onnx`: a user's own module as one ONNX file."""

import copy
from collections.abc import Sequence

import numpy as np
import onnx_ir
import onnxruntime
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from dien_batch._errors import DienError, explaining_os_errors
from dien_batch._storage import Location, PathLike
from dien_batch.onnx_export._graph import to_onnx
from dien_batch.onnx_export._layers import make_traceable
from dien_batch.output import OutputFile
from dien_batch.scoring import TOLERANCES, largest_difference

_MOST_BYTES = 2**31  # the limit of a protobuf, and so of one ONNX file


@explaining_os_errors
def export_onnx(
    module: nn.Module,
    example: Sequence[Tensor],
    path: PathLike,
    *,
    check: Sequence[Sequence[Tensor]] = (),
    output_names: Sequence[str] | None = None,
    tolerance: float = TOLERANCES["fp32"],
    overwrite: bool = False,
) -> float:
    """Export a module that holds any `AUGRU` or `DIEN`, with each recurrence as a scripted loop.

    The graph's inputs are named as the arguments of `forward` are. The module is not changed.

    Args:
        example: those arguments. Each axis stays dynamic, unless the module fixes its size or the
            example's is 1.
        check: further such arguments, ideally of other shapes. ONNX Runtime must agree with PyTorch
            on these and on the example, or nothing is written.
        tolerance: on the difference in any output. It is relative for values beyond 1.

    Returns:
        The largest difference found.
    """
    calls = [example, *check]
    if not all(isinstance(x, tuple | list) and all(map(torch.is_tensor, x)) for x in calls):
        raise DienError("Give the example, and each entry of `check`, as a tuple of tensors.")
    (file := OutputFile(Location.parse(path), overwrite, "path")).check()
    calls = [tuple(x.detach().cpu() for x in call) for call in calls]
    original = copy.deepcopy(module).cpu().eval()
    if sum(x.nbytes for x in (*original.parameters(), *original.buffers())) >= _MOST_BYTES:
        raise DienError("One ONNX file holds under 2 GB of weights. Make the tables smaller.")
    with torch.no_grad():  # outputs may be nested, and the exporter flattens them in this order
        expected = [list(filter(torch.is_tensor, tree_leaves(original(*call)))) for call in calls]

    # Cloned, since tracing would merge two inputs that are given the same tensor.
    inputs = tuple(x.clone() for x in calls[0])
    dynamic = torch.export.ShapesCollection()
    for x in inputs:
        dynamic[x] = dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO)
    model = to_onnx(make_traceable(original), inputs, dynamic, output_names=output_names)
    _mark_fixed_axes(model)
    data = onnx_ir.to_proto(model).SerializeToString()

    difference = _largest_difference(data, calls, expected)
    if difference > tolerance:
        raise DienError(
            f"ONNX Runtime differs from PyTorch by {difference:.1e}, more than {tolerance:.0e}, so "
            "nothing was written. Does the module draw random numbers, or branch on its input?"
        )
    file.write_bytes(data)
    return difference


def _mark_fixed_axes(model: onnx_ir.Model) -> None:
    """If tracing fixes an axis, the exporter leaves it dynamic and merely names it, say, "3".

    A runtime would then accept any size for it, and give a wrong result.
    """
    for value in model.graph.inputs:
        sizes = [int(str(size)) if str(size).isdigit() else size for size in value.shape or ()]
        value.shape = onnx_ir.Shape(sizes)


def _largest_difference(
    model: bytes, calls: Sequence[Sequence[Tensor]], expected: Sequence[Sequence[Tensor]]
) -> float:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    largest = 0.0
    for call, outputs in zip(calls, expected, strict=True):
        inputs = {each.name: x.numpy() for each, x in zip(session.get_inputs(), call, strict=True)}
        try:
            results = session.run(None, inputs)
        except Exception as error:  # ONNX Runtime's exceptions have no narrower common base.
            raise DienError(
                f"The graph does not run on inputs of the shapes {[list(x.shape) for x in call]}: "
                f"{' '.join(str(error).split())}. An axis is fixed if its size in the example is "
                "1, or if the module loops over it in Python."
            ) from error
        for actual, wanted in zip(results, map(Tensor.numpy, outputs), strict=True):
            scale = np.maximum(np.abs(wanted), 1)
            largest = max(largest, largest_difference(actual / scale, wanted / scale))
    return largest
