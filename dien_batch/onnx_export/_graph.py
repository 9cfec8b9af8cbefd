"""Turning a trained network into an ONNX graph."""

import copy
from typing import Any

import onnx_ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, RemoveUnusedNodesPass

from dien_batch._terminal import without_warnings
from dien_batch.model import DIEN
from dien_batch.onnx_export import _scripts
from dien_batch.onnx_export._files import to_files
from dien_batch.onnx_export._fused import mark_cuts, name_cuts
from dien_batch.onnx_export._layers import fold_batch_norms, make_traceable
from dien_batch.scoring import Graph, Precision
from dien_batch.tables import Encoders

# An axis stays dynamic only if its example size is above 1.
_EXAMPLE_SIZES = {"users": 2, "steps": 3, "candidates": 5}
_DTYPES = {"fp32": torch.float32, "fp16": torch.float16}
_TRANSLATIONS: dict[Any, Any] = {
    torch.ops.dien_batch.recur.default: _scripts.recur,
    torch.ops.aten.to.dtype: _scripts.to,
    torch.ops.aten.rsub.Scalar: _scripts.subtract_from,
    torch.ops.aten.numpy_T.default: _scripts.transposed,
}


def export_graph(model: DIEN, encoders: Encoders, precision: Precision = "fp32") -> Graph:
    """The ONNX files of a bundle. The model is not changed."""
    model = make_traceable(copy.deepcopy(model).cpu().eval(), _DTYPES[precision])
    if model.is_standard:
        fold_batch_norms(model.head)
        if model.evolution is not None and precision == "fp32":  # what the fused kernels cover
            mark_cuts(model)

    axes: dict[str | int, Any] = {name: torch.export.Dim(name) for name in _EXAMPLE_SIZES}
    example, dynamic = {}, {}
    for each in encoders.inputs:
        shape = each.shape(**_EXAMPLE_SIZES)
        example[each.name] = torch.zeros(shape, dtype=getattr(torch, each.dtype))
        dynamic[each.name] = {i: axes[axis] for i, axis in enumerate(each.axes) if axis in axes}

    module = _ByName(model.to(_DTYPES[precision])).eval()
    names = {"input_names": list(example), "output_names": list(encoders.outputs)}
    # Decomposing traces the network twice more, which doubles the time. For our own layers,
    # `_TRANSLATIONS` has the few operators that would need it.
    graph = to_onnx(module, (example,), (dynamic,), decomposes=not model.is_standard, **names)
    name_cuts(graph)
    return to_files(graph)


def to_onnx(
    module: torch.nn.Module,
    example: tuple[Any, ...],
    dynamic: Any,
    decomposes: bool = True,
    **names: Any,
) -> onnx_ir.Model:
    """Trace a module that has been through `make_traceable`, and clean up its graph."""
    # It warns about torch's internals, such as that torchvision is not installed.
    with without_warnings():
        traced = torch.export.export(module, example, dynamic_shapes=dynamic)
        if not decomposes:
            traced.run_decompositions = lambda *_: traced
        program = torch.onnx.export(
            traced,
            dynamic_shapes=dynamic if isinstance(dynamic, tuple) else None,  # it names the axes
            custom_translation_table=_TRANSLATIONS,
            opset_version=_scripts.OPSET,
            verbose=False,
            **names,
        )
    assert program is not None
    # The exporter notes stack traces on each node, which would publish the user's paths.
    ClearMetadataAndDocStringPass()(program.model)
    _drop_unused_states(program.model)
    _suit_scans_to_openvino(program.model)
    return program.model


class _ByName(torch.nn.Module):
    """Takes the model's keyword arguments as one dict, so that the exporter can name their axes."""

    def __init__(self, model: DIEN) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return self.model(**inputs)


def _drop_unused_states(model: onnx_ir.Model) -> None:
    """Where only a `Scan`'s last state is read, do not keep the state of every step in memory."""
    for scan in (node for node in model.graph if node.op_type == "Scan"):
        if not (scan.outputs[1].uses() or scan.outputs[1].is_graph_output()):
            scan.resize_outputs(1)
            scan.attributes["body"].as_graph().outputs.pop()


def _suit_scans_to_openvino(model: onnx_ir.Model) -> None:
    """Give each `Scan`'s body its own copy of its weights, and typed inputs and outputs.

    OpenVINO refuses a body that reads the outer graph, and gives empty results for an untyped one.
    """
    for number, scan in enumerate(node for node in model.graph if node.op_type == "Scan"):
        step, state = scan.attributes["body"].as_graph(), scan.inputs[0]
        assert state is not None
        for value in (*step.inputs, *step.outputs):
            value.type = state.type
        for weight in model.graph.initializers.values():
            if uses := [use for use in weight.uses() if use.node.graph is step]:
                own = onnx_ir.val(f"{weight.name}_{number}", const_value=weight.const_value)
                step.register_initializer(own)
                for node, place in uses:
                    node.replace_input_with(place, own)
    RemoveUnusedNodesPass()(model)
