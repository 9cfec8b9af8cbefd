"""`dien-batch recbole train`, `convert` and `import`, on tiny atomic files."""

import os
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
import yaml
from recbole.trainer import Trainer

from helpers import cli, refusal

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
HEADER = "user_id:token\titem_id:token\ttimestamp:float"


def atomic(config, **files):
    Path("tiny").mkdir()
    for suffix, lines in files.items():
        Path(f"tiny/tiny.{suffix.replace('_', '.')}").write_text("\n".join(lines) + "\n")
    Path("c.yaml").write_text(yaml.safe_dump({"embedding_size": 4, "epochs": 1, **config}))
    return {"dataset": "tiny", "config": "c.yaml"}


def event_lines(rows):
    return [f"{row % 8}\t{row * 7 % 131}\t{row}" for row in rows]


def test_a_pickle_is_not_opened_without_the_flag(monkeypatch):
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("it was opened"))
    Path("model.pth").write_bytes(b"anything")
    assert "can run any code" in refusal("recbole", "import", "model.pth", output="run")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_convert_keeps_ids_as_they_are(encoding, newline):
    Path("shop").mkdir()
    files = {
        "inter": "user_id:token\titem_id:token\ttimestamp:float\n007\tNA\t1e3\n7\té\t\n",
        "item": "item_id:token\ttags:token_seq\tsizes:float_seq\nNA\ta  b\t1 2.5\né\t\t\n",
    }
    for suffix, text in files.items():
        Path(f"shop/shop.{suffix}").write_text(text, encoding, newline=newline)
    cli("recbole", "convert", dataset="shop", output="out")
    assert pq.read_table("out/events.parquet").to_pydict() == {
        "user_id": ["007", "7"],
        "item_id": ["NA", "é"],
        "timestamp": [1000, None],
        "line": [0, 1],
    }
    items = pq.read_table("out/items.parquet").to_pydict()
    assert (items["tags"], items["sizes"]) == ([["a", "b"], []], [[1, 2.5], []])
    Path("shop/shop.user").write_text("user_id,age\n1,2\n")
    assert "NAME:TYPE" in refusal("recbole", "convert", dataset="shop", output="again")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('item_id:token\ttitle:token\n1\t"Weird\n2\tFoo\n3\t12" vinyl\n', "'Weird' is not closed"),
        ("item_id:token\ttimestamp:float\n1\tnoon\n", "Field 'timestamp'"),
        ("item_id:token\titem_id:token\n1\t2\n", "each field once"),
    ],
)
def test_convert_names_a_fault(text, message):
    Path("shop").mkdir()
    Path("shop/shop.inter").write_text(text)
    Path("c.yaml").write_text("data_path:\nfield_separator: \\t\n")
    assert message in refusal("recbole", "convert", dataset="shop", config="c.yaml", output="out")


def test_the_command_needs_no_config_for_ones_own_files():
    Path("tiny").mkdir()
    rows = "".join(f"{row % 8}\t{row * 7 % 31}\t{row}\n" for row in range(64))
    Path("tiny/tiny.inter").write_text("user_id:token\titem_id:token\ttimestamp:float\n" + rows)
    assert "test auc" in cli("recbole", "train", dataset="tiny", epochs=1, output="run").output


def test_the_command_keeps_to_the_cards_that_it_was_given(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    flags = atomic({"gpu_id": 0}, inter=[HEADER, *event_lines(range(48))])
    cli("recbole", "train", dataset="tiny", epochs=1, output="run")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "3"
    assert "does not allow that card" in refusal("recbole", "train", **flags, output="again")


def test_a_last_batch_of_one_row_trains():
    lines = [f"{line}\t{row % 2}" for row, line in enumerate(event_lines(range(48)))]
    config = {
        "load_col": {"inter": ["user_id", "item_id", "timestamp", "label"]},
        "eval_args": {"split": {"LS": "valid_and_test"}, "order": "TO", "mode": "labeled"},
        "train_neg_sample_args": None,
        "train_batch_size": 23,  # of 24
    }
    flags = atomic(config, inter=[HEADER + "\tlabel:float", *lines])
    assert "test logloss" in cli("recbole", "train", **flags, output="run").output


@pytest.mark.parametrize("form", ["events", "lists"])
def test_pre_split_data_trains_and_converts(form, monkeypatch):
    splits = {"train": range(8, 64), "valid": range(64, 72), "test": range(72, 80)}
    files = {f"{name}_inter": [HEADER, *event_lines(rows)] for name, rows in splits.items()}
    if form == "lists":
        for lines, rows in zip(files.values(), splits.values(), strict=True):
            earlier = [" ".join(str(n * 7 % 131) for n in range(row % 8, row, 8)) for row in rows]
            lines[:] = map("\t".join, zip(lines, ["item_id_list:token_seq", *earlier], strict=True))
    flags, sizes = atomic({"benchmark_filename": list(splits)}, **files), []
    evaluate = Trainer.evaluate

    def counting(trainer, data, **settings):
        sizes.append(data.dataset.inter_feat["item_length"].tolist())
        return evaluate(trainer, data, **settings)

    monkeypatch.setattr(Trainer, "evaluate", counting)
    assert "test auc" in cli("recbole", "train", **flags, output="run").output
    assert sizes == [[7 + (form == "lists")] * 8, [8 + (form == "lists")] * 8]

    cli("recbole", "convert", **flags, output="out")
    events = pq.read_table("out/events.parquet")
    assert events["split"].to_pylist() == ["train"] * 56 + ["valid"] * 8 + ["test"] * 8
    if form == "lists":
        first = pq.read_table("out/histories.parquet").to_pylist()[0]
        assert first == {"user_id": "0", "history": [str(n * 7 % 131) for n in range(0, 80, 8)]}
    assert "benchmark_filename" in refusal("recbole", "convert", dataset="tiny", output="again")


def test_what_trains_also_converts():
    lines = [f"{line}\t1.5\t2" for line in event_lines(range(64))]
    lines[:3] = "0\t0\t0\tNone\t2", "1\t7\t1", "2\t14\t2\t1.5\t-"
    config = {"load_col": {"inter": ["user_id", "item_id", "timestamp", "price"]}}
    flags = atomic(config, inter=[HEADER + "\tprice:float\tunused:float", *lines])
    cli("recbole", "train", **flags, output="run")
    cli("recbole", "convert", **flags, output="out")
    events = pq.read_table("out/events.parquet")[:4].to_pydict()
    assert (events["price"], events["unused"]) == ([None, None, 1.5, 1.5], ["2", None, "-", "2"])


@pytest.mark.parametrize(
    ("config", "lines", "message"),
    [
        ({}, [HEADER, '1\t"5\t1', *event_lines(range(40))], "tiny.inter, the quote before"),
        ({}, [HEADER.replace("\t", ","), "1,2,3"], "tiny.inter is"),
        (
            {"metrics": ["NDCG"], "valid_metric": "NDCG@10", "eval_args": {"mode": "labeled"}},
            [HEADER, *event_lines(range(40))],
            "mode 'labeled' makes none",
        ),
    ],
)
def test_recboles_errors_come_with_a_file_and_a_cause(config, lines, message):
    assert message in refusal("recbole", "train", **atomic(config, inter=lines), output="run")


def test_nothing_in_a_config_is_run_as_python():
    Path("planted.pth").write_bytes(b"cos\nmkdir\n(Vunpickled\ntR.")
    config = {
        "note": "open('evaluated', 'w').close()",
        "quoted": "\"open('evaluated', 'w')\"",
        "mlp_hidden_size": "[5, 3]",
        "dataset_save_path": "planted.pth",
        "dataloaders_save_path": "planted.pth",
    }
    cli("recbole", "train", **atomic(config, inter=[HEADER, *event_lines(range(48))]), output="run")
    assert not Path("evaluated").exists()
    assert not Path("unpickled").exists()
    config = yaml.safe_load(Path("run/run.json").read_text())["config"]
    assert config["model"]["head_sizes"] == [5, 3]
