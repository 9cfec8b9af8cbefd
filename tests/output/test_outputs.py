"""One contract, which every kind of output keeps.

Each kind is written through its own command, in two versions. Only the slow work that makes a
model or a report is replaced, by stored results.
"""

import errno
import json
import shutil
from contextlib import suppress
from functools import cache
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

import dien_batch
from dien_batch import DienError
from dien_batch._storage import Location
from dien_batch.cli._scoring import _load
from dien_batch.datasets import convert_json
from dien_batch.evaluation import _backtest
from dien_batch.evaluation._setup import Judgement
from dien_batch.onnx_export import _export
from dien_batch.options import Request
from dien_batch.output import OutputFile, _swap
from dien_batch.pipeline.sinks._delta import DeltaOutput
from dien_batch.refreshing import _refresh
from dien_batch.runs import RunManifest
from dien_batch.scoring import BundleManifest, Hardware, predict_files
from dien_batch.training import _train

from cached_models import cache_models
from helpers import ROOT, write
from writes import WRITES, before_write, each_kill, forbid_swaps, is_over, restore

STORED = ROOT / "tests/formats/4"
OLD, NEW = 1, 2
engine_of = cache(lambda bundle: _load(str(bundle), None, Hardware("cpu", engine="onnxruntime"))[0])


class Model:
    name, manifest = "out", BundleManifest

    def __init__(self, patch, bundle, users):
        """The versions share a name, and each has a file that the other lacks."""
        stored = json.loads((STORED / self.manifest.KIND / self.manifest.FILE).read_text())
        del stored["manifest_checksum"]
        self.files = lambda version: self.manifest.with_files(
            {"both": b"%d" % version, f"only-{version}": b""}, **stored
        )
        self.patch(patch)

    def read(self, place):
        return int(self.manifest.read_all(Location.parse(place))[1]["both"])


class Run(Model):
    manifest = RunManifest

    def patch(self, patch):
        def train(_, writer, options, *__):
            with writer.checkpoint() as stream:
                stream.write(b"an epoch")
            writer.publish(self.files(options.seed) | {"report.html": b""})

        patch.setattr(_train, "_train", train)

    def write(self, place, version, table, overwrite):
        dien_batch.train(table, place, seed=version, overwrite=overwrite)


class Bundle(Model):
    def patch(self, patch):
        patch.setattr(_export.Run, "load", lambda run, _: int(run.name))
        patch.setattr(_export, "_with_items", lambda version, _: version)
        patch.setattr(_export, "_bundle_of", lambda version, *_: (self.files(version), 0))

    def write(self, place, version, table, overwrite):
        dien_batch.export(str(version), place, items=table, overwrite=overwrite)


class RefreshedBundle(Model):
    def patch(self, patch):
        def refreshed(source, *_):
            return type("", (), {"to_files": lambda: self.files(int(source.name))}), 0

        patch.setattr(_refresh, "_refreshed", refreshed)

    def write(self, place, version, table, overwrite):
        dien_batch.refresh(str(version), place, events=table, overwrite=overwrite)


class Scored:
    name, output_format = "out", "parquet"

    def __init__(self, patch, bundle, users):
        self.bundle, self.users = bundle, users
        cache_models(patch)

    def write(self, place, version, table, overwrite):
        flags = {"top_k": version, "overwrite": overwrite, "output_format": self.output_format}
        dien_batch.score(self.bundle, place, histories=table, device="cpu", **flags)

    def read(self, place):
        return len(pq.read_table(str(place), filesystem=pa.fs.LocalFileSystem())) / self.users


class Delta(Scored):
    output_format = "delta"

    def __init__(self, patch, bundle, users):
        super().__init__(patch, bundle, users)
        patch.setitem(WRITES, DeltaOutput, ["_commit"])
        patch.setattr(DeltaOutput, "name", "commit", raising=False)
        patch.setattr(DeltaOutput, "exists", lambda _: True, raising=False)

    def read(self, place):
        if not (place / "_delta_log").exists():
            raise FileNotFoundError
        return (
            sum(pa.table(DeltaTable(place).get_add_actions())["num_records"].to_pylist())
            / self.users
        )


class Related(Scored):
    def write(self, place, version, table, overwrite):
        flags = {"top_k": version, "overwrite": overwrite, "available": table}
        dien_batch.related(STORED / "bundle", place, kind="similar", **flags)

    def read(self, place):
        table = pq.read_table(str(place), filesystem=pa.fs.LocalFileSystem())
        return len(table) and len(table) / len(table["item_id"].unique())


class Predicted(Scored):
    name = "out.parquet"

    def write(self, place, version, table, overwrite):
        flags = {"output": place, "histories": table, "top_k": version, "overwrite": overwrite}
        predict_files(engine_of(self.bundle), Request.of(flags))


class Prepared(Scored):
    name = "out.parquet"

    def write(self, place, version, table, overwrite):
        sources = [table.parent / f"{version}.json"]
        sources[0].write_text('{"a": 1}\n' * version * self.users)
        sources += [table] if table in place.resolve().parents else []
        convert_json(list(map(str, sources)), OutputFile(Location.parse(place), overwrite), None)


class Report(Scored):
    name = "out.html"

    def __init__(self, patch, bundle, users):
        def judge(_, own):
            return Judgement({}, [], [], [], lambda _: f"<title>DIEN backtest</title>{own.k}")

        super().__init__(patch, bundle, users)
        patch.setattr(_backtest, "backtest_lists", judge)

    def write(self, place, version, table, overwrite):
        dien_batch.backtest(self.bundle, histories=table, k=version, report=place)

    def read(self, place):
        return int(place.read_text()[-1])


FOLDERS = [Run, Bundle, RefreshedBundle, Scored, Related, Delta]
KINDS = [(kind, "") for kind in (*FOLDERS, Predicted, Prepared, Report)]
KINDS += [(kind, " in place") for kind in (Run, Bundle, Scored)]


class Output:
    """One kind's place, in a folder that holds nothing else."""

    def __init__(self, kind, table, folder, is_in_place):
        self.kind, self.table, self.place = kind, table, folder / "disk" / kind.name
        self.may_not_open = is_in_place and isinstance(kind, Scored)
        self.earlier = folder / kind.name
        self.write(OLD, self.earlier)

    def write(self, version, place=None, overwrite=True, table=None):
        self.kind.write(place or self.place, version, table or self.table, overwrite)

    def read(self):
        """The version that a reader gets, or None."""
        with suppress(DienError, OSError, pa.ArrowException):
            return self.kind.read(self.place) or None
        return None

    def assert_is(self, version):
        """And that nothing else is left."""
        assert self.read() == version
        assert list(self.place.parent.iterdir()) == [self.place]
        left = {file.name for file in self.place.glob("*")}
        assert not {name for name in left if "unfinished" in name or name[0] == "."}
        assert not left & {f"only-{OLD + NEW - version}", "checkpoint.pt"}


def name_of(kind):
    return kind[0].__name__ + kind[1]


@pytest.fixture(params=KINDS, ids=name_of)
def output(request, bundle, shop, tmp_path, monkeypatch):
    kind, is_in_place = request.param
    if is_in_place:
        forbid_swaps(monkeypatch)
    events = shop["events"][:40]
    if kind is Related:
        events = events.select(["item_id"])
    table = write(tmp_path / "events", part=events)["part"].parent
    users = len(shop["events"][:40]["user_id"].unique())
    return Output(kind(monkeypatch, bundle, users), table, tmp_path, is_in_place)


# tests/pipeline/test_kills.py does the same, and more, to the Beam job's Parquet folder.
except_the_job = pytest.mark.parametrize(
    "output", [each for each in KINDS if each[0] is not Scored], ids=name_of, indirect=True
)


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


@except_the_job
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_kill_at_any_write_leaves_a_whole_result_and_the_command_finishes(output, overwrite):
    before = OLD if overwrite else None

    def command():
        output.write(NEW, overwrite=overwrite)

    for _ in each_kill(command, output.place, overwrite and output.earlier):
        found = output.read()
        assert found in {before, NEW}
        must_replace = found == NEW and (output.place.is_file() or is_over(output.place))
        output.write(NEW, overwrite=overwrite or must_replace or isinstance(output.kind, Related))
        output.assert_is(NEW)


@except_the_job
def test_of_two_writers_the_later_wins_wherever_it_overtakes(output):
    failures = 0
    for number in count(1 + (type(output.kind) in FOLDERS)):  # a folder's first write is its claim
        restore(output.place, output.earlier)
        overtaken = []

        def overtake(_, overtaken=overtaken):
            patch.undo()
            overtaken.append(output.write(OLD))

        with pytest.MonkeyPatch.context() as patch:
            before_write(patch, number, overtake)
            try:
                output.write(NEW)
            except DienError as error:
                failures += str(error).startswith("A later job has taken over") or pytest.fail(
                    str(error)
                )
        if not overtaken:
            break
        output.assert_is(OLD)
    assert failures


def test_a_reader_at_any_write_gets_the_earlier_result_and_then_the_new(output):
    seen = []
    restore(output.place, output.earlier)
    with pytest.MonkeyPatch.context() as patch:
        before_write(patch, 1, lambda _: seen.append(output.read()))
        output.write(NEW)
    seen = [each for each in [*seen, output.read()] if each or not output.may_not_open]
    assert seen == sorted(seen)
    assert set(seen) == {OLD, NEW}


@pytest.mark.parametrize("kind", [Run, Bundle])
@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_model_that_is_replaced_at_any_read_opens_whole(
    kind, is_in_place, shop, tmp_path, monkeypatch
):
    if is_in_place:
        forbid_swaps(monkeypatch)
    output, real = (
        Output(kind(monkeypatch, None, 0), shop["items"], tmp_path, False),
        Location.read_bytes,
    )
    seen = []
    for number in range(8):
        restore(output.place, output.earlier)
        calls = count()

        def read(place, calls=calls, number=number):
            if next(calls) == number:
                output.write(NEW)
            return real(place)

        monkeypatch.setattr(Location, "read_bytes", read)
        seen.append(output.read())
    assert set(seen) == {OLD, NEW}


@pytest.mark.parametrize(
    "theirs",
    [
        {"manifest.json": '{"name": "an app"}', "item-1.parquet": "mine", "report.html": "mine"},
        {"run.json": '{"format_version": 1}'},
        {"checkpoint.pt": "mine"},
        {"_summary.json": '{"rows": 3}'},
        {"part-00000.parquet": "mine"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_a_foreign_folder_is_refused_and_stays_as_it_is(output, theirs):
    output.place.mkdir(parents=True)
    for name, text in theirs.items():
        (output.place / name).write_text(text)
    before = contents(output.place.parent)
    with pytest.raises(DienError, match=r"did not write|is a folder"):
        output.write(NEW)
    assert contents(output.place.parent) == before


def test_a_result_is_replaced_only_on_request(output):
    restore(output.place, output.earlier)
    if isinstance(output.kind, Report):  # it has no such flag, and replaces only a report
        output.place.write_text("<title>My page</title>1")
    with pytest.raises(DienError, match=r"Add --overwrite|no backtest's report"):
        output.write(NEW, overwrite=False)
    output.assert_is(OLD)


def test_an_output_in_an_input_is_refused(output, tmp_path):
    (tmp_path / "link").symlink_to(output.table)
    name, before = output.kind.name, contents(output.table)
    cases = [(output.table / name, None), (tmp_path / "link" / "below" / name, None)]
    if type(output.kind) in FOLDERS:
        cases += [(output.table, None), (tmp_path, None)]
        cases += [(output.table / name, f"{output.table}/**/*.parquet")]
    if not isinstance(output.kind, Prepared):
        cases += [(output.table / name, f"{output.table}/*")]
    for place, table in cases:
        with pytest.raises(DienError, match="overlaps the"):
            output.write(NEW, place, table=table)
    assert contents(output.table) == before
    if type(output.kind) in FOLDERS:  # which this glob does not take
        output.write(NEW, output.table / name, table=f"{output.table}/*.parquet")


@pytest.mark.parametrize("name", ["a #1?b", "[é]* 100% 'x'", "day=1;$HOME"])
def test_odd_characters_in_the_path_are_plain_ones(output, name, tmp_path):
    output.place = tmp_path / name / f"{name}{output.kind.name}"
    output.write(OLD, overwrite=False)
    output.write(NEW)
    output.assert_is(NEW)


def test_a_full_disk_at_any_write_is_named_and_spares_the_earlier_result(output):
    for number in count():
        restore(output.place, output.earlier)
        calls = count()

        def make_folder(place, calls=calls, number=number, real=Location.make_folder):
            if next(calls) >= number:
                raise OSError(errno.ENOSPC, "No space left on device")
            real(place)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Location, "make_folder", make_folder)
            try:
                output.write(NEW)
                break
            except DienError as error:
                message = str(error)
        assert "No space left" in message
        assert output.read() in (OLD, NEW)
        output.write(NEW)
        output.assert_is(NEW)
    assert number


@pytest.mark.parametrize("kind", [Run, Bundle])
def test_the_users_own_files_stay_beside_a_model(kind, shop, tmp_path, monkeypatch):
    output = Output(kind(monkeypatch, None, 0), shop["items"], tmp_path, False)
    restore(output.place, output.earlier)
    mine = [
        "notes.txt",
        ".unfinished/draft.txt",
        "item-9.parquet",
        "plots/loss.png",
        *["report.html"] * (kind is Bundle),
    ]
    for file in (output.place / name for name in mine):
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    exchange = _swap.exchange

    def write_meanwhile(*folders):
        (output.place / "plots/late.png").write_text("mine")
        exchange(*folders)

    monkeypatch.setattr(_swap, "exchange", write_meanwhile)
    output.write(NEW)
    assert output.read() == NEW
    mine.append("plots/late.png")
    assert {(output.place / name).read_text() for name in mine} == {"mine"}


def test_an_output_in_a_scored_table_is_refused(output, tmp_path):
    table = shutil.copytree(STORED / "scored", tmp_path / "scored")
    with pytest.raises(DienError, match="lies in the scored table"):
        output.write(NEW, table / output.kind.name)
    output.write(NEW, table / "_mine" / output.kind.name)


def test_a_file_of_a_model_is_no_output(tmp_path):
    folder = shutil.copytree(STORED / "bundle", tmp_path / "bundle")
    with pytest.raises(DienError, match="belongs to a run or a bundle"):
        OutputFile(Location.parse(folder / "items.parquet"), overwrite=True).check()


def test_a_model_that_is_refused_leaves_no_folder(shop, tmp_path):
    with pytest.raises(DienError, match="no column 'timestamp'"):
        dien_batch.train(shop["events"].drop_columns("timestamp"), tmp_path / "runs" / "today")
    assert list(tmp_path.iterdir()) == []
