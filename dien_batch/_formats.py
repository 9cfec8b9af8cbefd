"""What runs and bundles share: a folder of files under a versioned manifest with checksums.

A new version of the folder is written into `.unfinished/`, and its manifest last. That one step
commits it. The files are then moved up, and until that is done a reader takes each from wherever it
is. So whenever a writer is killed, the earlier version opens or the new one does. The earlier
version's other files are listed beside the new one, so that whoever moves it up also deletes them.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, Self

from pydantic import ValidationError

from dien_batch._config import Settings, first_problem
from dien_batch._errors import DienError
from dien_batch._mapping import ChecksumError, map_checked
from dien_batch._storage import Location
from dien_batch._upgrades import Upgrade

_STAGING = ".unfinished"
_FIRST = "first-version"  # marks that the folder held nothing before, so nothing needs --overwrite
_OUTDATED = "outdated.json"
# Their readers take views and no copies, so all processes can share a large one.
_MAPPED, _MAPPED_BYTES = (".arrow", ".npy"), 16 << 20
# Ours although no manifest may list them: the report, and what earlier releases left behind.
_UNLISTED = re.compile(
    r"report\.html|checkpoint\.safetensors|(item|profile|context|event)-\d+\.parquet"
)


class Manifest(Settings):
    """The JSON file that describes a stored folder."""

    KIND: ClassVar[str]
    FILE: ClassVar[str]
    VERSION: ClassVar[int]
    MADE_BY: ClassVar[str]
    UPGRADES: ClassVar[Mapping[int, Upgrade]]

    format_version: int
    checksums: dict[str, str]
    """The SHA-256 of each other file in the folder."""

    @classmethod
    def read(cls, folder: Location) -> Self:
        if not folder.exists():
            raise DienError(f"The {cls.KIND} {folder} does not exist. Check the path.")
        if not cls.is_in(folder):
            raise DienError(
                f"{folder} is not a {cls.KIND}: it holds no {cls.FILE}. "
                f"Give the folder that `{cls.MADE_BY}` wrote."
            )
        try:
            fields = json.loads(cls._find(folder, cls.FILE).read_bytes())
            if fields["format_version"] > cls.VERSION:
                raise DienError(
                    f"The {cls.KIND} {folder} has format version {fields['format_version']}, and "
                    f"this release reads up to version {cls.VERSION}. Upgrade dien-batch."
                )
            if fields.pop("manifest_checksum") != _checksum_of_fields(fields):
                raise cls._damaged(folder, f"{cls.FILE} was changed after it was written")
            for version in range(fields["format_version"], cls.VERSION):
                fields = cls.UPGRADES[version](fields, partial(cls._read_file, folder, fields))
            return cls.model_validate(fields)
        except ValidationError as error:
            raise cls._damaged(folder, f"in {cls.FILE}, {first_problem(error)}") from error
        except (ValueError, KeyError, TypeError) as error:
            raise cls._damaged(folder, f"{cls.FILE} is not a valid manifest") from error

    def read_files(self, folder: Location) -> dict[str, bytes]:
        return {name: self._read_file(folder, vars(self), name) for name in self.checksums}

    @classmethod
    def _read_file(cls, folder: Location, fields: Mapping[str, Any], name: str) -> bytes:
        file, expected = cls._find(folder, name), fields["checksums"][name]
        if not (info := file.info()).is_file:
            raise cls._damaged(folder, f"{name} is missing")
        if name.endswith(_MAPPED) and info.size > _MAPPED_BYTES and os.name == "posix":
            with suppress(ChecksumError):
                return map_checked(file, expected)
        elif checksum(data := file.read_bytes()) == expected:
            return data
        raise cls._damaged(folder, f"{name} does not match its checksum")

    @classmethod
    def check_destination(cls, folder: Location, overwrite: bool) -> None:
        """Refuse, before any work is done, a folder that `write` must not touch."""
        if folder.is_file():
            raise DienError(f"{folder} is a file. Give a new folder as --output.")
        folder.require_writable()
        if folder.is_empty(but_for=_STAGING) or (folder / _STAGING / _FIRST).is_file():
            return
        if not cls.is_in(folder):
            raise DienError(f"{folder} is not empty and not a {cls.KIND}. Choose another --output.")
        if not overwrite:
            raise DienError(f"{folder} already holds a {cls.KIND}. Add --overwrite to replace it.")

    @classmethod
    def write(
        cls,
        folder: Location,
        files: Mapping[str, bytes],
        extras: Mapping[str, bytes],
        /,
        **fields: object,
    ) -> Self:
        """`extras` are files for people, which may be changed or removed later."""
        checksums = {name: checksum(data) for name, data in files.items()}
        manifest = cls.model_validate(
            {"format_version": cls.VERSION, "checksums": checksums, **fields}
        )
        stored = manifest.model_dump(mode="json")
        stored["manifest_checksum"] = _checksum_of_fields(stored)
        staging = folder / _STAGING
        is_first = not cls.is_in(folder) or (staging / _FIRST).is_file()
        cls._move_up(folder)
        folder.clear_temporaries()
        outdated = sorted(cls._own_files(folder) - {*files, *extras})
        marks = {_FIRST: b""} if is_first else {}
        marks |= {_OUTDATED: json.dumps(outdated).encode()} if outdated else {}
        try:
            for name, data in {**marks, **files, **extras}.items():
                (staging / name).write_bytes(data)
            (staging / cls.FILE).write_bytes(json.dumps(stored, indent=2).encode() + b"\n")
        finally:
            cls._move_up(folder)
        (staging / _FIRST).delete()
        staging.delete_folder()
        return manifest

    @classmethod
    def is_in(cls, folder: Location) -> bool:
        return cls._find(folder, cls.FILE).is_file()

    @classmethod
    def _find(cls, folder: Location, name: str) -> Location:
        staging = folder / _STAGING
        is_staged = (staging / cls.FILE).is_file() and (staging / name).is_file()
        return (staging if is_staged else folder) / name

    @classmethod
    def _own_files(cls, folder: Location) -> set[str]:
        """The files of the version that a folder holds. The user's own files there are not."""
        listed: set[str] = set()
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):  # none, or damaged
            listed = set(json.loads((folder / cls.FILE).read_bytes())["checksums"])
        names = (entry.base_name for entry in folder.entries() if entry.is_file)
        return {name for name in names if name in listed or _UNLISTED.fullmatch(name)}

    @classmethod
    def _move_up(cls, folder: Location) -> None:
        """Finish a version that was committed, or drop one that was not."""
        staging = folder / _STAGING
        staging.clear_temporaries()
        names = [entry.base_name for entry in staging.entries() if entry.base_name != _FIRST]
        is_committed = cls.FILE in names
        if is_committed and _OUTDATED in names:
            outdated = set(json.loads((staging / _OUTDATED).read_bytes()))
            for name in sorted(cls._own_files(folder) & outdated):
                (folder / name).delete()
        for name in sorted(names, key=lambda name: name == cls.FILE):
            if is_committed and name != _OUTDATED:
                (staging / name).move_to(folder / name)
            else:
                (staging / name).delete()

    @classmethod
    def _damaged(cls, folder: Location, cause: str) -> DienError:
        return DienError(
            f"The {cls.KIND} {folder} is damaged: {cause}. "
            f"Copy it again, or make a new one with `{cls.MADE_BY}`."
        )


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _checksum_of_fields(fields: Mapping[str, object]) -> str:
    return checksum(json.dumps(fields, sort_keys=True).encode())
