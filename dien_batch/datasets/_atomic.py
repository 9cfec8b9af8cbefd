"""RecBole's atomic files as our tables, with the original ids. RecBole itself is not needed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import yaml

from dien_batch._errors import DienError
from dien_batch.datasets._folder import Tables

_FILES = {"events": "inter", "items": "item", "users": "user"}
_TYPES = ("token", "token_seq", "float", "float_seq")
_LINE = "line"


@dataclass(frozen=True)
class AtomicDataset:
    folder: Path
    name: str
    settings: Mapping[str, Any]
    """RecBole's, from the user's YAML file."""

    @classmethod
    def find(cls, dataset: str, config: Path | None) -> "AtomicDataset":
        """`dataset` is a folder, or a name under `data_path`. Nothing is downloaded."""
        settings = _read_yaml(config) if config else {}
        name = Path(dataset).resolve().name
        folders = [Path(dataset), Path(settings.get("data_path", "dataset"), dataset)]
        if (recbole := find_spec("recbole")) and recbole.origin:
            folders.append(Path(recbole.origin).parent / "dataset_example" / dataset)
        for folder in folders:
            if any(folder.glob("*.inter")):
                return cls(folder.resolve(), name, settings)
        raise DienError(
            f"There is no {name}.inter in {folders[0]} or {folders[1]}. Give the folder of the "
            "atomic files as --dataset, or set data_path in a --config file."
        )

    def tables(self) -> Tables:
        files = {table: self.folder / f"{self.name}.{suffix}" for table, suffix in _FILES.items()}
        tables = {
            table: self._read(file)
            for table, file in files.items()
            if file.exists() or table == "events"
        }
        # RecBole orders events that share a time by their place in the file.
        events = tables["events"]
        if _LINE in events.column_names:
            raise DienError(f"{files['events']} has a field {_LINE!r}, a name we need. Rename it.")
        return {**tables, "events": events.append_column(_LINE, pa.array(np.arange(len(events))))}

    def _read(self, file: Path) -> pa.Table:
        try:
            options = {
                "read_options": pyarrow.csv.ReadOptions(
                    encoding=self.settings.get("encoding") or "utf8"
                ),
                "parse_options": pyarrow.csv.ParseOptions(
                    delimiter=self.settings.get("field_separator", "\t")
                ),
            }
            header = pyarrow.csv.open_csv(file, **options).schema.names
            # All as text first: the token 007 must not become 7.
            as_text = pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(header, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            )
            text = pyarrow.csv.read_csv(file, **options, convert_options=as_text)
            fields = [field.rpartition(":")[::2] for field in header]
            columns = [
                self._parse(column, *field)
                for column, field in zip(text.columns, fields, strict=True)
            ]
        except (ValueError, LookupError, OSError) as error:
            raise DienError(
                f"Cannot read {file}: {error}. If its encoding or field_separator is not UTF-8 "
                "and a tab, set them in a --config file."
            ) from error
        return pa.table(columns, names=[name for name, _ in fields])

    def _parse(self, column: pa.ChunkedArray, name: str, kind: str) -> pa.ChunkedArray:
        if kind not in _TYPES or not name:
            raise ValueError(
                f"{name or kind!r} in its header is not NAME:TYPE with a type of {_TYPES}"
            )
        dtype = pa.float64() if kind.startswith("float") else pa.string()
        if not kind.endswith("_seq"):
            return column.cast(dtype)
        parts = pc.split_pattern(column, self.settings.get("seq_separator", " "))
        values, rows = pc.list_flatten(parts), pc.list_parent_indices(parts)
        # As in RecBole, a doubled separator makes no empty token.
        kept = pc.not_equal(values, "")
        offsets = np.searchsorted(rows.filter(kept), np.arange(len(column) + 1))
        return pa.ListArray.from_arrays(offsets, values.filter(kept).cast(dtype).combine_chunks())


class _Loader(yaml.SafeLoader):
    """Like RecBole's, it reads 1e-3 as a number, which YAML 1.1 does not."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def _read_yaml(file: Path) -> dict[str, Any]:
    try:
        settings = yaml.load(file.read_bytes(), _Loader) or {}
    except yaml.YAMLError as error:
        raise DienError(f"Cannot read {file} as YAML: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise DienError(f"{file} should hold RecBole's settings as `key: value` lines.")
    return settings
