"""Which nodes of a graph would fall back to the CPU on a GPU.

The facts are from the CUDA section of docs/OperatorKernels.md in ONNX Runtime's repository, at
commit 008eeb96, for opset 18 and the four types that a graph of ours may hold. An operator that
is not listed here counts as having no kernel: look it up there before adding it.
Clip, Erf, Flatten, LayerNormalization, LessOrEqual, Max, Min and Scan are from the symbols of
release 1.32's CUDA provider.
Two operators have a kernel but are left out: cuDNN refuses BatchNormalization from 65,536
rows, and Loop makes the host wait in each step.
"""

import onnx
from onnx import TensorProto

OPSET = 18
REALS = {TensorProto.FLOAT, TensorProto.FLOAT16}
NUMBERS = {*REALS, TensorProto.INT64}
ANY = {*NUMBERS, TensorProto.BOOL}
KERNELS = {
    **dict.fromkeys(["GRU", "Gemm", "MatMul", "PRelu", "Erf", "LayerNormalization"], REALS),
    **dict.fromkeys(["Exp", "Reciprocal", "Sigmoid", "Softmax", "Sqrt", "Tanh"], REALS),
    **dict.fromkeys(["Add", "Div", "Mul", "Neg", "ReduceSum", "Sub"], NUMBERS),
    **dict.fromkeys(["Clip", "Equal", "Greater", "Less", "LessOrEqual", "Max", "Min"], NUMBERS),
    **dict.fromkeys(["Cast", "Concat", "Expand", "Flatten", "Gather", "Identity", "Scan"], ANY),
    **dict.fromkeys(["Reshape", "Shape", "Slice", "Split", "Squeeze", "Transpose"], ANY),
    "Unsqueeze": ANY,
    "ConstantOfShape": {TensorProto.INT64},
    "Range": {TensorProto.FLOAT, TensorProto.INT64},
}


def without_cuda_kernel(graph):
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph), strict_mode=True)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", OPSET)]
    return list(problems(model.graph, {}))


def problems(graph, outer_types):
    values = [*graph.input, *graph.value_info, *graph.output]
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    types = outer_types | types | {tensor.name: tensor.data_type for tensor in graph.initializer}
    for node in graph.node:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "Constant":  # ONNX Runtime makes it an initializer
            continue
        others = {types[name] for name in [*node.input, *node.output] if name}
        if types[node.input[0]] not in KERNELS.get(node.op_type, ()) or others - ANY:
            yield f"{node.op_type} on types {others}"
        if node.op_type == "GRU" and attributes["linear_before_reset"].i != 1:
            yield "GRU with the reset gate before the product"
        if node.op_type == "Scan":
            yield from problems(attributes["body"].g, types)
