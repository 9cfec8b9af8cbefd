"""Giving items that are new since the export a vector from their features, inside the graph."""

from dataclasses import replace

import numpy as np
import onnx
import pyarrow as pa

from dien_batch._config import ITEM_LENGTH, Columns
from dien_batch._errors import DienError
from dien_batch._formats import checksum
from dien_batch._mapping import to_npy, view_npy
from dien_batch.refreshing._checks import check_new_items
from dien_batch.scoring import Bundle, Graph, ItemEncoder
from dien_batch.tables import (
    UNKNOWN,
    Catalog,
    Floats,
    Indices,
    KeyedTable,
    Table,
    Vocabulary,
    item_values,
)


def with_new_items(bundle: Bundle, source: Table, columns: Columns) -> Bundle:
    """Give an embedding to each item of the table that has none. Known items stay as they are."""
    encoders, retriever, encoder = bundle.encoders, bundle.retriever, bundle.item_encoder
    if encoder is None or retriever is None:
        raise DienError(
            "The bundle cannot give new items features. If its model has none, leave --items out. "
            "If an earlier release exported it, export its run again."
        )
    table, embedded = KeyedTable.of_items(source, columns, encoder.fields), encoders.embedded_items
    values = item_values(encoder.fields, table.ids, table.rows, encoders.item_values)
    encoders = replace(encoders, item_values=values)  # the rules read these, also of known items
    known = encoders.items.encode(table.ids)
    is_new = pa.array((known == UNKNOWN) | (known >= embedded))
    table = replace(table, ids=table.ids.filter(is_new), rows=table.rows.filter(is_new))
    new = Catalog.build(encoder.fields, table, None)
    check_new_items(new)
    if new.items.size == 1:
        return replace(bundle, encoders=encoders)

    # The items with an embedding come first, and the cold items, known only by their counts, last.
    ids = pa.concat_arrays([encoders.items.ids[: embedded - 1], new.items.ids])
    catalog = Vocabulary(Vocabulary(ids).extended(encoders.items.ids)[0].ids)
    places, features = np.arange(embedded, len(ids) + 1), []
    for old, added in zip(encoders.item_features, new.matched_features(), strict=False):
        codes = np.zeros((catalog.size, max(old.shape[1], added.shape[1])), np.int64)
        codes[:embedded, : old.shape[1]] = old[:embedded]
        codes[places, : added.shape[1]] = added[1:]
        features.append(codes)
    encoders = replace(
        encoders, items=catalog, cold_items=catalog.size - 1 - len(ids), item_features=features
    )
    statistics, vectors = retriever.statistics.reindexed(catalog), _vectors(encoder, new)[1:]
    if statistics.is_described is not None:
        statistics.is_described[places] = new.is_described[1:]
    retriever = retriever.with_statistics(statistics, encoders)
    if retriever.vectors:
        counts = retriever.statistics.counts[places]
        searched = retriever.vectors.extended(vectors / ITEM_LENGTH, counts)
        retriever = replace(retriever, vectors=searched)
    return _with_embeddings(replace(bundle, encoders=encoders, retriever=retriever), vectors)


def _vectors(encoder: ItemEncoder, new: Catalog) -> Floats:
    """[items, width]: what the network's `ItemEmbedding` gives for items without a learned id."""
    by_field = []
    for number, (table, codes) in enumerate(zip(encoder.tables, new.codes, strict=True)):
        if number in new.vectors:  # a pretrained vector, whose table is a projection
            projected = new.vectors[number].astype(np.float32) @ table[1:]
            by_field.append(np.where(codes, projected, table[0]))
        else:
            by_field.append(_mean(table, codes))
    if not encoder.adds_fields:
        return np.hstack(by_field)
    total = np.sum(by_field, axis=0)
    return total * (ITEM_LENGTH / np.linalg.norm(total, axis=1, keepdims=True).clip(min=1e-12))


def _mean(table: Floats, codes: Indices) -> Floats:
    """[items, width]: the mean over each list of codes. Zeros are padding, unless it is empty."""
    is_used = (codes != UNKNOWN) | (np.arange(codes.shape[1]) == 0)
    total = sum(table[own] * used[:, None] for own, used in zip(codes.T, is_used.T, strict=True))
    return total / is_used.sum(axis=1, keepdims=True, dtype=np.float32)


def _with_embeddings(bundle: Bundle, rows: Floats) -> Bundle:
    """Append rows to the item embedding table, in the ONNX graph and in each of its fused parts.

    A large table is an external file, whose offset, length and checksum the graph records.
    """
    files, graph = dict(bundle.graph.files), onnx.load_from_string(bundle.graph.model).graph
    name = next(
        x.input[0] for x in graph.node if x.op_type == "Gather" and x.input[1] == "candidates"
    )
    own = next(each for each in graph.initializer if each.name == name)
    table = view_npy(files[name]) if name in files else onnx.numpy_helper.to_array(own)
    table = np.vstack([table, rows.astype(table.dtype)])
    if name in files:
        files[name] = to_npy(table)

    def grown(data: bytes) -> bytes:
        model = onnx.load_from_string(data)
        for value in (*model.graph.input, *model.graph.value_info):
            if value.name == name:
                value.type.tensor_type.shape.dim[0].dim_value = len(table)
        for tensor in (each for each in model.graph.initializer if each.name == name):
            if name not in files:
                tensor.CopyFrom(onnx.numpy_helper.from_array(table, name))
                continue
            tensor.dims[0] = len(table)
            place = {"offset": len(files[name]) - table.nbytes, "length": table.nbytes}
            for entry in (*tensor.external_data, *model.metadata_props):
                value = checksum(files[name]) if entry.key == name else place.get(entry.key)
                entry.value = entry.value if value is None else str(value)
        return model.SerializeToString()

    files |= {file: grown(data) for file, data in files.items() if file.endswith(".onnx")}
    fused = bundle.fused and replace(bundle.fused, parts=list(map(grown, bundle.fused.parts)))
    return replace(bundle, graph=Graph(files), fused=fused)
