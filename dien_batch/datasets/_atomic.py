"""Reading RecBole's atomic files as tables, with the original ids and without RecBole."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import yaml

from dien_batch._errors import DienError
from dien_batch.datasets._folder import Tables
from dien_batch.datasets.csv._records import (
    columns_of,
    open_text,
    read_block,
    read_records,
    sum_by_record,
)

_TYPES = ("token", "token_seq", "float", "float_seq")
# What pandas, and so RecBole, takes for a missing number.
_MISSING = pa.array(
    ["", "None", "NULL", "null", "NA", "N/A", "n/a", "<NA>", "#N/A", "#NA", "#N/A N/A"]
)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AtomicDataset:
    """A RecBole data set: its folder of atomic files, and the settings to read them with."""

    folder: Path
    name: str
    settings: Mapping[str, Any]
    """RecBole's settings, from the user's YAML file."""

    @classmethod
    def find(cls, dataset: str, config: Path | None) -> "AtomicDataset":
        """`dataset` is a folder, or a name under `data_path`. Nothing is downloaded."""
        settings = _read_yaml(config) if config else {}
        if Path(dataset).is_file():
            raise DienError(f"{dataset} is a file. Give its folder as --dataset.")
        name = Path(dataset).resolve().name
        folders = [Path(dataset), Path(str(settings.get("data_path") or "dataset"), dataset)]
        if (recbole := find_spec("recbole")) and recbole.origin:
            folders.append(Path(recbole.origin).parent / "dataset_example" / dataset)
        for folder in folders:
            if any(file.name.startswith(f"{name}.") for file in folder.glob("*.inter")):
                return cls(folder.resolve(), name, settings)
        raise DienError(
            f"There is no {name}.inter in {folders[0]} or {folders[1]}. Give the folder of the "
            "atomic files as --dataset, or set data_path in a --config file."
        )

    def _setting(self, key: str, default: str) -> str:
        return str(self.settings.get(key) or default)

    @property
    def event_files(self) -> dict[str, Path]:
        """The .inter files by the name of their split, which is "" unless they are pre-split."""
        splits = self.settings.get("benchmark_filename")
        files = {str(split): self.folder / f"{self.name}.{split}.inter" for split in splits or ()}
        files = files or {"": self.folder / f"{self.name}.inter"}
        for file in files.values():
            if not file.is_file():
                found = ", ".join(sorted(each.name for each in self.folder.glob("*.inter")))
                raise DienError(
                    f"There is no {file}, only {found}. For pre-split files, set "
                    "benchmark_filename: [train, valid, test] in a --config file."
                )
        return files

    def fields_of_events(self) -> list[str]:
        with self._open(next(iter(self.event_files.values()))) as (_, types):
            return list(types)

    def tables(self) -> Tables:
        parts = {split: self._read(file) for split, file in self.event_files.items()}
        try:
            events = pa.concat_tables(parts.values(), promote_options="default")
        except pa.ArrowException as error:
            raise DienError(
                f"The .inter files of {self.folder} differ: {error}. Fix one."
            ) from error
        # RecBole orders events that share a time by their place in the file.
        added = {"line": pa.array(np.arange(len(events)))}
        if "" not in parts:
            added["split"] = pa.array(np.repeat(list(parts), list(map(len, parts.values()))))
            if (time := self._setting("TIME_FIELD", "timestamp")) not in events.column_names:
                added[time] = added["line"]
        for name, column in added.items():
            if name in events.column_names:
                raise DienError(
                    f"{self.name}.inter has a field {name!r}, a reserved name. Rename it."
                )
            events = events.append_column(name, column)

        files = {table: self.folder / f"{self.name}.{table[:-1]}" for table in ("items", "users")}
        tables = {table: self._read(file) for table, file in files.items() if file.exists()}
        return {"events": events, **tables, **self._histories(events)}

    def _histories(self, events: pa.Table) -> Tables:
        """If each event lists its earlier items: each user's last list, plus that event's item."""
        user = self._setting("USER_ID_FIELD", "user_id")
        item = self._setting("ITEM_ID_FIELD", "item_id")
        lists = item + self._setting("LIST_SUFFIX", "_list")
        if not {user, item, lists} <= set(events.column_names):
            return {}
        last = events.take(events.group_by(user).aggregate([("line", "max")])["line_max"].sort())
        owners = np.append(pc.list_parent_indices(last[lists]), np.arange(len(last)))
        items = pa.chunked_array([*pc.list_flatten(last[lists]).chunks, *last[item].chunks])
        offsets = np.append(0, np.bincount(owners).cumsum())
        in_order = items.take(np.argsort(owners, kind="stable")).combine_chunks()
        history = pa.ListArray.from_arrays(offsets, in_order)
        return {"histories": pa.table({user: last[user], "history": history})}

    def _read(self, file: Path) -> pa.Table:
        with self._open(file) as (source, types):
            cells = self._read_cells(source, len(types), file)
        columns = {}
        for column, (name, kind) in zip(cells, types.items(), strict=True):
            try:
                columns[name] = self._parse(column, kind)
            except pa.ArrowInvalid as error:
                problem = f"Field {name!r} of {file} is not a {kind}: {error}."
                if self._is_loaded(name, file.suffix[1:]):
                    raise DienError(f"{problem} Fix the value or the type.") from error
                _log.warning("%s RecBole does not load it, so it is kept as text.", problem)
                columns[name] = column
        return pa.table(columns)

    def _is_loaded(self, name: str, suffix: str) -> bool:
        """Whether RecBole's `load_col` and `unload_col` select this field of a file."""
        if name in ((self.settings.get("unload_col") or {}).get(suffix) or ()):
            return False
        default = {"inter": [self._setting("TIME_FIELD", "timestamp")]}
        loaded = self.settings.get("load_col", default)
        return loaded is None or loaded.get(suffix) == "*" or name in (loaded.get(suffix) or ())

    @property
    def _separator(self) -> str:
        return self._setting("field_separator", "\t").replace("\\t", "\t")

    @contextmanager
    def _open(self, file: Path) -> Iterator[tuple[TextIO, dict[str, str]]]:
        """The file after its header, and the type of each field that the header names."""
        encoding = self._setting("encoding", "utf-8")
        with open_text(file, encoding, "`encoding` in a --config file") as source:
            header = source.readline().strip("\ufeff\n").split(self._separator)
            types = dict(field.partition(":")[::2] for field in header)
            if len(types) < len(header) or "" in types or set(types.values()) - set(_TYPES):
                raise DienError(
                    f"The header of {file} is {header}. Name each field once, as NAME:TYPE with "
                    f"a type of {', '.join(_TYPES)}, or set field_separator in a --config file."
                )
            yield source, types

    def _read_cells(self, source: TextIO, width: int, file: Path) -> list[pa.ChunkedArray]:
        """Columns of text, since the token 007 must not become 7. A row may be short."""
        parts, block = [], read_block(source, file)
        for records in read_records(block, source, file, self._separator, line=2, strict=False):
            cells = records.cells
            broken = cells.values.filter(pc.match_substring(cells.values, "\n"))
            if len(broken):
                raise DienError(
                    f"In {file}, the quote before {broken[0].as_py().splitlines()[0]!r} is not "
                    "closed on its line, and would swallow the next rows. Close or remove it."
                )
            is_filled = sum_by_record(cells, pc.binary_length(cells.values)) > 0
            parts.append([column.filter(is_filled) for column in columns_of(cells, width)])
        return [pa.chunked_array([part[i] for part in parts], pa.string()) for i in range(width)]

    def _parse(self, column: pa.ChunkedArray, kind: str) -> pa.ChunkedArray:
        dtype = pa.float64() if kind.startswith("float") else pa.string()
        if kind.startswith("float"):
            column = pc.utf8_trim_whitespace(column)
            column = pc.if_else(pc.is_in(column, _MISSING), None, column)
        if not kind.endswith("_seq"):
            return column.cast(dtype)
        parts = pc.split_pattern(column, self._setting("seq_separator", " "))
        values, rows = pc.list_flatten(parts), pc.list_parent_indices(parts)
        # As in RecBole, a doubled separator makes no empty token.
        kept = pc.not_equal(values, "")
        offsets = np.searchsorted(rows.filter(kept), np.arange(len(column) + 1))
        return pa.ListArray.from_arrays(offsets, values.filter(kept).cast(dtype).combine_chunks())


class _YamlLoader(yaml.SafeLoader):
    """Like RecBole's loader, it reads 1e-3 as a number, which YAML 1.1 does not."""


_YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def _read_yaml(file: Path) -> dict[str, Any]:
    try:
        settings = yaml.load(file.read_bytes(), _YamlLoader) or {}
    except yaml.YAMLError as error:
        raise DienError(f"Cannot read {file} as YAML: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise DienError(f"{file} should hold RecBole's settings as `key: value` lines.")
    return settings
