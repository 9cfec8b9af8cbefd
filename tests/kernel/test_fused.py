"""The fused engine: when it is used, when it falls back to ONNX Runtime, and what a bundle stores.

tests/parity compares it with the equations, for every variant.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dien_batch
from dien_batch._storage import Location
from dien_batch.kernel import _machine
from dien_batch.scoring import Bundle, FusedSettings, Graph, Hardware, open_engine
from dien_batch.tables import pack_grids

from helpers import ROOT, assert_same_scores, cli, summary


def test_it_is_the_default_and_the_summary_names_the_engine(job, clean):
    for flag, name in [(None, "fused"), ("onnxruntime", "onnxruntime")]:
        assert name in cli("score", **job, engine=flag, overwrite=True).output
        assert summary(job["output"])["engine"] == name
        assert_same_scores(job["output"], clean)


def test_a_bundle_without_kernel_weights_falls_back_and_says_why(caplog):
    caplog.set_level("INFO", "dien_batch")
    assert dien_batch.Scorer(ROOT / "tests/formats/1/bundle", device="cpu").engine == "onnxruntime"
    assert "the fused kernel needs" in caplog.text


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("weights", "probe rows differ"),
        ("memory", "no executable memory"),
        ("package", "dien_batch.scoring.engines._fused"),
        ("variable", "DIEN_BATCH_VECTORS"),
    ],
)
def test_a_kernel_that_cannot_run_falls_back_to_onnx_runtime(
    fault, cause, bundle, monkeypatch, caplog
):
    def refuse(*_):
        raise OSError("no executable memory")

    loaded = Bundle.load(Location.parse(bundle))
    match fault:
        case "weights":
            loaded.fused.weights["evolution.U"] *= 1.01
        case "memory":
            monkeypatch.setattr(_machine, "_compile", refuse)
        case "package":
            monkeypatch.setitem(sys.modules, cause, None)
        case "variable":
            monkeypatch.setenv(cause, "mmx")
    assert open_engine(loaded, Hardware("cpu")).name == "onnxruntime"
    assert "the fused kernel cannot run" in caplog.text
    assert cause in caplog.text


def test_a_score_is_the_same_in_any_lane_call_and_thread(scorer, shop, clean):
    def alone(user):
        rows = pa.compute.field("user_id") == user
        scored = scorer.score(shop["candidates"].filter(rows), shop["events"]).scored
        return scored.equals(clean.filter(rows))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(alone, range(1, 40)))


def test_no_part_holds_a_large_table(aisles):
    bundle = Bundle.load(Location.parse(aisles["bundle"]))
    [table] = bundle.fused.tables(bundle.graph).values()
    assert table.shape == (1201, 64)
    assert sum(map(len, bundle.fused.parts)) < table.nbytes


def test_no_two_parts_look_up_the_same_vectors(aisles):
    bundle = Bundle.load(Location.parse(aisles["bundle"]))
    nodes = [node for part in bundle.fused.parts for node in onnx.load_from_string(part).graph.node]
    [table] = bundle.graph.tables
    indices = sorted(node.input[1] for node in nodes if table in node.input)
    assert indices == ["candidates", "history"]


def test_a_table_inside_the_graph_is_viewed_there_as_released_bundles_need(aisles):
    bundle = Bundle.load(Location.parse(aisles["bundle"]))
    [(name, table)] = bundle.graph.tables.items()
    inside = Graph({"model.onnx": b"before" + table.tobytes() + b"after"})
    places = {"tables": {name: {"offset": 6, "shape": table.shape}}}
    settings = FusedSettings.model_validate(bundle.fused.settings.model_dump() | places)
    earlier = replace(bundle, graph=inside, fused=replace(bundle.fused, settings=settings))
    assert np.shares_memory(earlier.fused.tables(inside)[name], np.frombuffer(inside.model, "B"))
    assert open_engine(earlier, Hardware("cpu")).name == "fused"  # so it passed its probes


def test_onnx_runtime_has_its_own_copy_and_so_lets_the_file_go(bundle):
    loaded = Bundle.load(Location.parse(bundle))
    holders = sys.getrefcount(loaded.graph.whole)
    engine = open_engine(loaded, Hardware("cpu", engine="onnxruntime"))
    holders_now = sys.getrefcount(loaded.graph.whole)
    assert (engine.name, holders_now) == ("onnxruntime", holders)


@given(st.lists(st.integers(1, 700), min_size=1, max_size=150), st.sampled_from([8, 32]))
def test_grids_hold_each_row_and_fill_their_lanes(counts, lanes):
    groups = np.repeat(np.arange(len(counts)), counts)
    grids = list(pack_grids(groups, groups % 7, 256 * lanes, lanes=lanes))
    rows = np.concatenate([np.unique(grid) for grid in grids])
    assert np.array_equal(np.sort(rows), np.arange(len(groups)))
    assert all((groups[grid] == groups[grid[:, :1]]).all() for grid in grids)
    assert max(grid.size for grid in grids) <= 256 * lanes
    assert sum(len(grid) % lanes > 0 for grid in grids) <= 1


@pytest.mark.parametrize(("min_width", "shape"), [(1, (32, 1)), (8, (4, 8))])
def test_one_users_candidates_are_spread_over_the_lanes(min_width, shape):
    (grid,) = pack_grids(np.zeros(32, int), np.full(32, 5), 8192, lanes=32, min_width=min_width)
    assert grid.shape == shape


def test_a_grid_of_lanes_grows_while_its_histories_are_alike():
    def sizes(lengths):
        return [len(grid) for grid in pack_grids(np.arange(len(lengths)), lengths, 4096, lanes=16)]

    assert sizes(np.full(1000, 10)) == [1000]
    assert sizes(np.repeat([10, 20], 160)) == [160, 160]
    assert sizes(np.arange(128)) == [64, 64]
    assert sizes(np.full(128, 1000)) == [64, 64]
