"""The plugin against the real RecBole, on the first users of its ml-100k."""

from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import recbole
import torch
import yaml
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.trainer import HyperTuning, Trainer
from recbole.utils import init_seed

import dien_batch
from dien_batch.model import ClickDIEN as Network
from dien_batch.plugins.recbole import DIEN

from helpers import cli, refusal, scores_by_row, write

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
ML_100K = Path(recbole.__file__).parent / "dataset_example" / "ml-100k"
SMALL = {
    "epochs": 1,
    "embedding_size": 4,
    "mlp_hidden_size": [12, 8],
    "MAX_ITEM_LIST_LENGTH": 10,
    "train_batch_size": 256,
    "learning_rate": 0.02,
    "eval_args": {"split": {"LS": "valid_and_test"}, "order": "TO", "mode": "uni5"},
    "gpu_id": "",
    "show_progress": False,
    "load_col": {
        "inter": ["user_id", "item_id", "timestamp"],
        "user": ["user_id", "gender", "occupation"],
        "item": ["item_id", "release_year", "class"],
    },
}
FEW_USERS = {"user_inter_num_interval": "[20, 22]"}
EVERY_KIND = {
    "load_col": {
        "inter": ["user_id", "item_id", "timestamp"],
        "user": ["user_id", "age", "zip_code", "occupation"],
        "item": ["item_id", "movie_title", "release_year", "class"],
    },
    "numerical_features": ["age"],
    "normalize_field": ["age"],
}


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    """Age becomes a number, a user's zip code a list, and one film has no year and no genre."""
    folder = tmp_path_factory.mktemp("atomic") / "films"
    folder.mkdir()
    header, *events = (ML_100K / "ml-100k.inter").read_text().splitlines()
    # Seconds since the log began, which float32 holds exactly enough for RecBole to sort them.
    rows = [line.split("\t") for line in events]
    rows = [[*row[:3], str(int(row[3]) - 884_000_000)] for row in rows if int(row[0]) <= 25]
    (folder / "films.inter").write_text("\n".join([header, *map("\t".join, rows)]) + "\n")
    users = (ML_100K / "ml-100k.user").read_text()
    users = users.replace("age:token", "age:float").replace("zip_code:token", "zip_code:token_seq")
    (folder / "films.user").write_text(users)
    items = (ML_100K / "ml-100k.item").read_text()
    (folder / "films.item").write_text(
        items.replace("1995\tAnimation Children's Comedy\n", "\t\n", 1)
    )
    cli("recbole", "convert", dataset=folder, output=folder / "tables")
    return folder


def train(model, dataset, **settings):
    settings = {**SMALL, "data_path": str(dataset.parent), **settings}
    config = Config(model=model, dataset=dataset.name, config_dict=settings)
    init_seed(0, True)
    training, validation, test = data_preparation(config, create_dataset(config))
    trainer = Trainer(config, config.model_class(config, training.dataset))
    torch.autograd.set_detect_anomaly(False)
    trainer.fit(training, validation, verbose=False)
    metrics = trainer.evaluate(test)
    return SimpleNamespace(
        model=trainer.model, file=trainer.saved_model_file, test=test, metrics=metrics
    )


def assert_the_job_matches_predict(trained, run, tables, folder):
    """From the converted tables, with each user's last event held out as RecBole holds it out."""
    dataset, model = trained.test.dataset, trained.model.eval()
    rows = dataset.inter_feat.repeat_interleave(8)
    rows["item_id"] = torch.from_numpy(
        np.random.default_rng(0).integers(1, model.n_items, len(rows))
    )
    rows["item_id"][0] = dataset.token2id("item_id", "1")
    with torch.no_grad():
        expected = model.predict(rows).numpy()
    assert np.ptp(expected) > 0.2

    events = pq.read_table(tables / "events.parquet").to_pandas().sort_values(["timestamp", "line"])
    earlier = events.drop(events.groupby("user_id").tail(1).index)
    candidates = {name: dataset.id2token(name, rows[name]) for name in ("user_id", "item_id")}
    paths = write(
        folder, histories=pa.table(earlier), candidates={**candidates, "row": range(len(rows))}
    )
    cli("export", run, output=folder / "bundle")
    cli(
        "score",
        **paths,
        model=folder / "bundle",
        users=tables / "users.parquet",
        column="tiebreak=line",
        output=folder / "out",
    )
    np.testing.assert_allclose(scores_by_row(folder / "out"), expected, atol=1e-5, rtol=0)


def test_by_name_it_is_tuned_trained_loaded_and_imported(tmp_path, monkeypatch):
    from recbole import quick_start  # only the plugin makes this possible

    def fit(trainer, *data, real=Trainer.fit, **settings):
        trainers.append(trainer)
        return real(trainer, *data, **settings)

    trainers = []
    monkeypatch.setattr(Trainer, "fit", fit)
    monkeypatch.setattr("psutil.cpu_percent", lambda interval: 0)  # run_recbole would sleep
    fixed = SMALL | FEW_USERS | {"model": "DIENBatch", "dataset": "ml-100k", "epochs": 2}
    Path("c.yaml").write_text(yaml.safe_dump(fixed))
    tuning = HyperTuning(
        quick_start.objective_function,
        params_dict={"choice": {"learning_rate": [1e-9, 0.02]}},
        fixed_config_file_list=["c.yaml"],
    )
    tuning.run()
    result = quick_start.run_recbole(config_file_list=["c.yaml"], config_dict=tuning.best_params)
    assert [type(trainer.model) for trainer in trainers] == [DIEN] * 3
    assert tuning.best_params == {"learning_rate": 0.02}
    assert result["best_valid_score"] == tuning.best_score
    assert not torch.is_anomaly_enabled()

    file = trainers[-1].saved_model_file
    _, model, dataset, _, _, test = quick_start.load_data_and_model(file)
    assert type(model) is DIEN
    rows = test.dataset.inter_feat
    with torch.no_grad():
        expected = model.eval().predict(rows).numpy()
    assert np.ptp(expected) > 0.2

    cli("recbole", "import", file, trust_pickle=True, output="run")
    cli("recbole", "convert", dataset="ml-100k", output="ml")
    tables = {file.stem: pq.read_table(file) for file in Path("ml").glob("*.parquet")}
    assert [len(tables[name]) for name in ("events", "items", "users")] == [100_000, 1682, 943]
    new = pa.table({"item_id": ["new"], "release_year": ["1995"], "class": [["Comedy"]]})
    items = write(tmp_path, items=pa.concat_tables([tables["items"].select(new.column_names), new]))
    assert "1 items are new" in cli("export", "run", **items, output="bundle").output
    pairs = {name: dataset.id2token(name, rows[name]) for name in ("user_id", "item_id")}
    lists = [dataset.id2token("item_id", row[row > 0]).tolist() for row in rows["item_id_list"]]
    scores = dien_batch.Scorer("bundle", device="cpu").score(
        pa.table({**pairs, "row": range(len(rows))}),
        pa.table({"user_id": pairs["user_id"], "history": lists}),
        users=tables["users"],
    )
    np.testing.assert_allclose(scores_by_row(scores.scored), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"gru_type": "AUGRU", **EVERY_KIND},
        {"gru_type": "AGRU", "pooling_mode": "sum"},
        {"gru_type": "AIGRU", "dropout_prob": 0.2, "mlp_hidden_size": [9]},
        {"gru_type": "GRU"},
    ],
    ids=lambda settings: settings["gru_type"],
)
def test_an_imported_checkpoint_scores_as_in_recbole(films, tmp_path, settings):
    trained = train("DIEN", films, **settings)
    with mock.patch.object(torch.cuda, "device_count", side_effect=RuntimeError("an old driver")):
        cli("recbole", "import", trained.file, trust_pickle=True, output="run")
    assert not torch.is_anomaly_enabled()
    assert_the_job_matches_predict(trained, "run", films / "tables", tmp_path)


@pytest.mark.parametrize("own", [{}, {"extractor_width": 12, "evolution_steps": 3}], ids=str)
def test_the_plugin_trains_ranks_and_scores_as_in_recbole(own, films, tmp_path):
    trained = train(DIEN, films, **EVERY_KIND, epochs=2, dien_batch=own)
    model = trained.model.eval()
    assert trained.metrics["auc"] > 0.65
    assert sum(isinstance(module, Network) for module in model.modules()) == 1

    rows, extracted = trained.test.dataset.inter_feat[:5], []
    hook = model._network.extractor.register_forward_hook(lambda *io: extracted.append(len(io[2])))
    with torch.no_grad():
        ranked = model.full_sort_predict(rows)
        hook.remove()
        pairs = rows.repeat_interleave(model.n_items)
        pairs["item_id"] = torch.arange(model.n_items).repeat(5)
        np.testing.assert_allclose(ranked.ravel(), model.predict(pairs), atol=1e-6, rtol=0)
    assert sum(extracted) == 5

    model.save_run("run")
    assert_the_job_matches_predict(trained, "run", films / "tables", tmp_path)


def test_it_has_the_defaults_of_recboles_dien_and_leaves_that_its_name(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    ours, by_class, theirs = (Config(model, "ml-100k") for model in ("DIENBatch", DIEN, "DIEN"))
    assert ours.final_config_dict == theirs.final_config_dict | {"model": "DIENBatch"}
    assert by_class.final_config_dict == ours.final_config_dict
    assert theirs.model_class.__module__ == "recbole.model.sequential_recommender.dien"


def test_negatives_that_share_a_history_give_the_loss_of_separate_rows(films):
    settings = {"train_neg_sample_args": {"sample_num": 3}, "dien_batch": {"auxiliary": "off"}}
    trained = train(DIEN, films, **settings, user_inter_num_interval="[20, 60]")
    rows = trained.test.dataset.inter_feat.repeat(4)
    rows["item_id"] = torch.arange(1, len(rows) + 1)
    rows["label"] = (torch.arange(len(rows)) < len(rows) / 4).float()
    model = trained.model.eval()
    with torch.no_grad():
        expected = torch.nn.functional.binary_cross_entropy(model.predict(rows), rows["label"])
        for batch in (rows, rows[torch.randperm(len(rows))]):
            assert model.calculate_loss(batch).item() == pytest.approx(expected.item(), abs=1e-5)


def test_the_command_trains_and_leaves_only_the_run(films, tmp_path):
    full = {**SMALL["eval_args"], "mode": "full"}
    settings = {**SMALL, "eval_args": full, "metrics": ["Hit"], "valid_metric": "Hit@10"}
    Path("c.yaml").write_text(yaml.safe_dump(settings) + "weight_decay: 1e-6\n")
    assert (
        "test hit@10"
        in cli("recbole", "train", dataset=films, config="c.yaml", output="run").output
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c.yaml", "run"]


def test_what_cannot_be_carried_over_is_refused_by_name(films, tmp_path):
    def importing(file):
        return refusal("recbole", "import", file, trust_pickle=True, output="run")

    maximum = train("DIEN", films, pooling_mode="max", **FEW_USERS)
    assert "'class' has empty lists" in importing(maximum.file)
    assert "DIN" in importing(train("DIN", films, **FEW_USERS).file)
    torch.save(
        {"config": Config(DIEN, "films"), "state_dict": {}, "other_parameter": {}}, "old.pth"
    )
    assert "save_run" in importing("old.pth")
    Path("cut.pth").write_bytes(b"PK\x03\x04")
    assert "not a whole RecBole checkpoint" in importing("cut.pth")
    assert not Path("run").exists()
    with pytest.raises(dien_batch.DienError, match="pooling_mode"):
        train(DIEN, films, pooling_mode="max")
    assert "no typo.inter" in refusal("recbole", "train", dataset="typo", output="run")
