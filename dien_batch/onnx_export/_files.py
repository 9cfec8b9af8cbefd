"""From one exported model to a bundle's ONNX files.

Large embedding tables are stored as .npy files, so that a model may pass ONNX's limit of 2 GB.
"""

import onnx
import onnx_ir
from onnx.utils import Extractor

from dien_batch._formats import checksum
from dien_batch._mapping import to_npy, view_npy
from dien_batch.scoring import INTEREST_PART, MODEL, TABLE_PREFIX, WHOLE_PART, Graph, cut_part

_EXTERNAL_BYTES = 1 << 16  # a smaller table is simply copied into each part


def to_files(model: onnx_ir.Model) -> Graph:
    tables = _take_out_tables(model.graph)
    whole = onnx_ir.to_proto(model)
    files = {MODEL: _with_external_data(whole, tables), **tables}
    if tables:
        files[WHOLE_PART] = whole.SerializeToString()
    if "interest" in [each.name for each in whole.graph.output]:
        inputs = [each.name for each in whole.graph.input]
        files[INTEREST_PART] = cut_part(Extractor(whole), inputs, ["interest"])
    return Graph(files)


def _take_out_tables(graph: onnx_ir.Graph) -> dict[str, bytes]:
    """Turn each large embedding table into a file, and an input of that name."""
    files: dict[str, bytes] = {}
    for table in list(graph.initializers.values()):
        assert table.const_value is not None
        is_gathered = any(node.op_type == "Gather" for node in table.consumers())
        if is_gathered and table.const_value.nbytes > _EXTERNAL_BYTES:
            name = f"{TABLE_PREFIX}{len(files)}.npy"
            files[name] = to_npy(table.const_value.numpy())
            del graph.initializers[str(table.name)]
            table.name, table.const_value = name, None
            graph.inputs.append(table)
    return files


def _with_external_data(whole: onnx.ModelProto, tables: dict[str, bytes]) -> bytes:
    """`model.onnx`, in which the tables are not inputs but standard ONNX external data."""
    model = onnx.ModelProto()
    model.CopyFrom(whole)
    for each in [each for each in model.graph.input if each.name in tables]:
        data, table = tables[each.name], view_npy(tables[each.name])
        place = {"location": each.name, "offset": len(data) - table.nbytes, "length": table.nbytes}
        model.graph.initializer.add(
            name=each.name,
            data_type=each.type.tensor_type.elem_type,
            dims=table.shape,
            data_location=onnx.TensorProto.EXTERNAL,
            external_data=[{"key": key, "value": str(value)} for key, value in place.items()],
        )
        # So that the checksum of `model.onnx` stands for the whole model.
        model.metadata_props.add(key=each.name, value=checksum(data))
        model.graph.input.remove(each)
    return model.SerializeToString()
