"""Turning a trained network into an ONNX graph."""

from typing import Any

import onnx_ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, RemoveUnusedNodesPass

from dien_batch._terminal import without_warnings
from dien_batch.model import DIEN
from dien_batch.onnx_export import _scripts
from dien_batch.onnx_export._files import to_files
from dien_batch.onnx_export._modules import CUT_DOMAIN, exportable_copy
from dien_batch.scoring import Graph, Precision
from dien_batch.tables import Encoders

# An axis stays dynamic only if its example size is above 1.
_EXAMPLE_SIZES = {"users": 2, "steps": 3, "candidates": 5}
_DTYPES = {"fp32": torch.float32, "fp16": torch.float16}
_TRANSLATIONS: dict[Any, Any] = {
    torch.ops.dien_batch.extract.default: _scripts.extract,
    torch.ops.dien_batch.extract_reset_before.default: _scripts.extract_reset_before,
    torch.ops.dien_batch.evolve.default: _scripts.evolve,
    torch.ops.aten.to.dtype: _scripts.to,
    torch.ops.aten.rsub.Scalar: _scripts.subtract_from,
    torch.ops.aten.numpy_T.default: _scripts.transposed,
}


def export_graph(model: DIEN, encoders: Encoders, precision: Precision = "fp32") -> Graph:
    axes: dict[str | int, Any] = {name: torch.export.Dim(name) for name in _EXAMPLE_SIZES}
    example, dynamic = {}, {}
    for each in encoders.inputs:
        shape = each.shape(**_EXAMPLE_SIZES)
        example[each.name] = torch.zeros(shape, dtype=getattr(torch, each.dtype))
        dynamic[each.name] = {i: axes[axis] for i, axis in enumerate(each.axes) if axis in axes}

    module = _ByName(exportable_copy(model, _DTYPES[precision])).eval()
    names = {"input_names": list(example), "output_names": list(encoders.outputs)}
    # Decomposing traces the network twice more, which doubles the time. For our own layers,
    # `_TRANSLATIONS` has the few operators that would need it.
    graph = to_onnx(module, (example,), (dynamic,), decomposes=not model.is_standard, **names)
    _name_cuts(graph)
    return to_files(graph)


def to_onnx(
    module: torch.nn.Module,
    example: tuple[Any, ...],
    dynamic: Any,
    decomposes: bool = True,
    **names: Any,
) -> onnx_ir.Model:
    """For a module whose recurrent layers are scripted."""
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
    """Takes the model's keywords as one argument, which is how the exporter can name their axes."""

    def __init__(self, model: DIEN) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return self.model(**inputs)


def _name_cuts(model: onnx_ir.Model) -> None:
    """Turn each cut into a standard `Identity`, whose output has the cut's name."""
    values = onnx_ir.convenience.create_value_mapping(model.graph)
    for node in (node for node in model.graph if node.domain == CUT_DOMAIN):
        name = node.attributes.pop("name").as_string()
        if name in values:
            values[name].name = f"inner_{name}"
        node.domain, node.op_type, node.version = "", "Identity", _scripts.OPSET
        node.outputs[0].name = name
    model.opset_imports.pop(CUT_DOMAIN, None)


def _drop_unused_states(model: onnx_ir.Model) -> None:
    """Or a `Scan` would keep each step's state for each candidate, where only the last is read."""
    for scan in (node for node in model.graph if node.op_type == "Scan"):
        if not (scan.outputs[1].uses() or scan.outputs[1].is_graph_output()):
            scan.resize_outputs(1)
            scan.attributes["body"].as_graph().outputs.pop()


def _suit_scans_to_openvino(model: onnx_ir.Model) -> None:
    """It refuses a step that reads weights from the graph around it, and gives an empty result
    for one whose inputs have no type.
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
