"""Which columns become features, and of what kind."""

import json
import logging
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import dien_batch
from dien_batch import DienError
from dien_batch._config import PRESETS, Features
from dien_batch.tables import KeyedTable, Vocabulary, canonical_ids, readable
from dien_batch.training import Sources
from dien_batch.training.data._features import FieldLearner
from dien_batch.training.data._kinds import kind_of

from helpers import replace

RNG = np.random.default_rng(0)
EVEN = RNG.integers(1000, 9000, 300).tolist()
LONG_TAILED = RNG.lognormal(8, 2, 300).round().astype(int).tolist()
VECTORS = RNG.normal(size=(30, 8))
QUANTIZED = (40 * VECTORS).astype(np.int8)


@pytest.fixture(autouse=True)
def _show_the_log(caplog):
    caplog.set_level(logging.INFO, "dien_batch")


def learn(role, settings=None, ids=None, **columns):
    """The fields of an items or users table, by name, if training sees each of its ids."""
    rows = pa.table(columns)
    ids = canonical_ids(pa.array(range(len(rows)) if ids is None else ids), "id")
    seen = Vocabulary.of(ids)
    learner = FieldLearner(Features(**settings or {}))
    fields = learner.keyed_fields(KeyedTable(role, ids, rows), seen, np.ones(seen.size, int))
    return {field.spec.name: field for field in fields}


@pytest.mark.parametrize(
    ("name", "values", "settings", "kind"),
    [
        ("x", ["a"], {}, "category"),
        ("x", [1, 2], {}, "category"),
        ("x", [1.0, None], {}, "category"),
        ("x", [1.0, 2.0], {}, "number"),
        ("x", [1.5, None], {}, "number"),
        ("x", [Decimal("1.50"), None], {}, "number"),
        ("x", [1, 2], {"numeric": ["X"]}, "number"),
        ("x", [1.0, 2.0], {"categorical": ["x"]}, "category"),
        ("x", [["a"]], {}, "list"),
        ("x", [[1, 2, 3], [4]], {}, "list"),
        ("video_duration", [*map(float, EVEN), None], {}, "number"),
        ("Age", range(18, 80), {}, "number"),
        ("brandCount", EVEN, {}, "number"),
        ("x", LONG_TAILED, {}, "number"),
        ("author_id", LONG_TAILED, {}, "category"),
        ("priceID", [*map(float, EVEN)], {}, "category"),
        ("tab", range(15), {}, "category"),
        ("aisle", [*range(60)] * 3, {}, "category"),
        ("x", EVEN, {"categorical": ["x"]}, "category"),
        ("x", list(QUANTIZED), {}, "vector"),
        ("x", QUANTIZED.tolist(), {}, "vector"),
        ("x", (VECTORS > 0).astype(int).tolist(), {}, "vector"),
        ("x", ["+49 30 123 456", "+33 1 23 45 67"], {}, "category"),
    ],
)
def test_a_columns_kind_follows_from_the_config_its_type_name_or_values(
    name, values, settings, kind
):
    assert kind_of(name, pa.chunked_array([values]), Features(**settings)) == kind


@pytest.mark.parametrize("values", [EVEN, [*range(500)] * 2, np.abs(QUANTIZED).tolist()])
def test_whole_numbers_that_may_be_either_are_asked_about_unless_a_run_has_decided(values):
    column = pa.chunked_array([values])
    with pytest.raises(DienError, match=r"Are they a .* codes"):
        kind_of("x", column, Features())
    assert kind_of("x", column, Features(), earlier="category") == "category"


def test_a_decision_is_told_with_its_reason(caplog):
    learn("items", price=EVEN)
    assert "Reading 'price' as a quantity, since its name says so" in caplog.text


@pytest.mark.parametrize(
    "spell",
    [lambda v: str(v.tolist()), str, lambda v: ",".join(map(str, v))],
    ids=["list", "numpy", "commas"],
)
def test_vectors_as_text_are_the_same_vectors(spell):
    texts, lists = [*map(spell, VECTORS), "", None], [*VECTORS.tolist(), None, None]
    found, expected = (
        learn("items", v=column)["v"].vectors(pa.chunked_array([column]))
        for column in (texts, lists)
    )
    assert np.abs(expected).max() > 0.5
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_vectors_that_numpy_cut_short_are_refused():
    with pytest.raises(DienError, match="Write every vector in full"):
        learn("items", v=[str(vector) for vector in RNG.normal(size=(2, 2000))])


EMAILS = [f"person{number}@example.com" for number in range(100)]


@pytest.mark.parametrize(
    ("emails", "ids"),
    [
        (EMAILS, None),
        (EMAILS[:85] + EMAILS[:15], None),
        (EMAILS[:30] + ["unknown"] * 70, None),
        (EMAILS[:30] + [None] * 70, None),
        (EMAILS[:50] * 2, [*range(50)] * 2),
    ],
    ids=["all", "shared", "filler", "missing", "repeated rows"],
)
def test_a_column_that_names_each_user_is_left_out_unless_listed(emails, ids, caplog):
    columns = {"email": emails, "country": ["DE", "FR"] * 50}
    assert list(learn("users", None, ids, **columns)) == ["country"]
    assert "Not using 'email' of the users table" in caplog.text
    assert "email" in learn("users", {"user": ["email"]}, ids, **columns)


def test_a_value_that_one_user_has_is_not_stored():
    towns = ["Oslo", "Lima", "Pune"] * 30 + [f"hamlet {number}" for number in range(10)]
    stored = learn("users", town=towns)["town"].values.ids
    assert readable(stored).to_pylist() == ["Lima", "Oslo", "Pune"]


def test_rare_authors_stay_and_titles_get_a_hint(caplog):
    authors = [*range(750), *RNG.integers(750, 850, 250)]
    titles = [f"The tale of number {number}" for number in range(1000)]
    fields = learn("items", author_id=authors, title=titles, photos=[[each] for each in titles])
    assert list(fields) == ["author_id"]
    assert fields["author_id"].size > 800
    assert "'title' looks like prose" in caplog.text


def open_sources(events, samples=None, **settings):
    config = PRESETS["paper"].updated(settings, "the test")
    return Sources.open(config, events, None, None, samples)


def test_columns_of_the_samples_are_features_only_if_listed(shop, caplog):
    keys = ["user_id", "item_id", "timestamp", "label"]
    assert open_sources(shop["events"], shop["samples"]).samples.schema.names == keys
    assert "Not using device, hour, liked of the samples table.\n" in caplog.text
    listed = open_sources(shop["events"], shop["samples"], features={"context": ["hour"]})
    assert listed.samples.schema.names == [*keys, "hour"]
    with pytest.raises(DienError, match="'label' is a label"):
        open_sources(shop["events"], shop["samples"], features={"context": ["Label"]})


@pytest.mark.parametrize(
    ("name", "values"), [("label", [0, 1]), ("Clicked", [False, True]), ("label", [-1, 1])]
)
def test_impressions_are_not_learned_as_clicks(name, values, shop):
    events = replace(shop["events"][:20], **{name: [values * 10]})
    with pytest.raises(DienError, match=r"10 of 20 events were not clicked.*--samples"):
        open_sources(events)
    open_sources(events, shop["samples"])
    open_sources(events, training={"target_weights": {name: {"0": 0}}})


@pytest.mark.parametrize("labels", [[1, None], [0, 5], ["shoes", "hats"]])
def test_other_labels_do_not_refuse_an_event_log(labels, shop):
    sources = open_sources(replace(shop["events"][:20], label=[labels * 10]))
    assert sources.events.schema.names == ["user_id", "item_id", "timestamp"]


@pytest.mark.parametrize("column", ["user_id", "item_id"])
def test_ids_that_a_float_has_rounded_are_named_as_the_cause(column, shop):
    hashed = {column: [RNG.integers(2**60, 2**63, len(shop["samples"])).astype(float)]}
    with pytest.raises(DienError, match=f"samples table. Column '{column}' .* as float64"):
        open_sources(shop["events"], replace(shop["samples"], **hashed))


TAGS = [[f"genre {n % 5}", f"tag{n % 7}", f"tag{n % 3 + 7}"][: 1 + n % 3] for n in range(60)]


@pytest.mark.parametrize(
    "join", ["|".join, "; ".join, ",".join, str, json.dumps, lambda x: f"|{'|'.join(x)}|"]
)
def test_tags_that_are_joined_in_a_cell_are_a_set(join):
    joined, lists = (learn("items", tags=x)["tags"] for x in (list(map(join, TAGS)), TAGS))
    assert joined.values.ids == lists.values.ids
    new = [["tag9", "genre 1", "unheard of"], []]
    expected = lists.encode(pa.chunked_array([new]))
    for column in (list(map(join, new)), new):
        np.testing.assert_array_equal(joined.encode(pa.chunked_array([column])), expected)


@pytest.mark.parametrize(
    ("values", "settings"),
    [
        ([f"Town {n // 2}, Country {n % 40 // 20}" for n in range(80)], {}),
        (["Books", "Toys", "Garden", "Music", "Arts, Crafts", "Tools"] * 9, {}),
        ([f"{n % 9},{n % 4}9" for n in range(36)] * 2 + ["7"], {}),
        ([f"Jan {n % 9}, {2020 + n % 4}" for n in range(36)] * 2, {}),
        (list(map("|".join, TAGS)), {"categorical": ["x"]}),
    ],
)
def test_other_texts_with_separators_stay_whole(values, settings):
    assert learn("items", settings, x=values)["x"].spec.kind == "category"


def test_a_missing_value_does_not_change_a_columns_kind():
    floats = np.array(EVEN, float).tolist()
    for values in (floats, [*floats, None], [*floats, np.nan]):
        assert kind_of("calories", pa.chunked_array([values]), Features()) == "number"


def test_all_unclear_columns_are_asked_about_at_once(shop, tmp_path):
    ids = np.arange(len(EVEN))
    tables = {"items": {"item_id": ids, "a": EVEN, "b": EVEN}, "users": {"user_id": ids, "c": EVEN}}
    with pytest.raises(DienError, match=r"'a' holds.*'b' holds.*'c' holds.*Name each as `numeric`"):
        dien_batch.train(shop["events"], tmp_path / "run", **tables)
