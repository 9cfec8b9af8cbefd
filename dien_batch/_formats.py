"""What runs and bundles share: a folder of files under a versioned manifest with checksums."""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, ClassVar, Self

from pydantic import ValidationError

from dien_batch._config import Settings, first_problem
from dien_batch._errors import DienError
from dien_batch._mapping import ChecksumError, map_checked
from dien_batch._storage import Location

MODEL_WORK = ".unfinished"
"""The hidden folder in which a model's new files wait; see `output/_model.py`."""
_MANIFESTS = "run.json", "manifest.json"
# Large files of these types are memory-mapped. Their readers copy nothing, so processes share them.
_MAPPED, _MAPPED_BYTES = (".arrow", ".npy"), 16 << 20


class Manifest(Settings):
    """The JSON file that describes a stored folder."""

    KIND: ClassVar[str]
    FILE: ClassVar[str]
    VERSION: ClassVar[int]
    MADE_BY: ClassVar[str]
    """The command that writes such a folder, for messages."""
    UPGRADE: ClassVar[Callable[..., dict[str, Any]]]
    """Brings the fields of an earlier format up to `VERSION`."""
    CHECKPOINT: ClassVar[str] = ""
    UNLISTED: ClassVar[tuple[str, ...]] = ()
    """The model's files that have no checksum, since it opens without them."""

    format_version: int
    checksums: dict[str, str]
    """The SHA-256 of each other file in the folder."""

    @property
    def model_checksum(self) -> str:
        """One checksum over all files, so it changes whenever the scores can, as on a refresh."""
        return checksum("".join(sorted(self.checksums.values())).encode())

    @classmethod
    def stored(cls, folder: Location) -> dict[str, Any]:
        """The manifest's JSON, unchecked. Empty if there is none, or it is another program's."""
        return _stored(folder / cls.FILE)

    @classmethod
    def is_in(cls, folder: Location) -> bool:
        return bool(cls.stored(folder))

    @classmethod
    def read(cls, folder: Location) -> Self:
        return cls.read_all(folder, only=())[0]

    @classmethod
    def read_all(
        cls, folder: Location, only: Collection[str] | None = None
    ) -> tuple[Self, dict[str, bytes]]:
        """The manifest and its files, or `only` some of them, all checked and of one version."""
        while True:
            before = (folder / cls.FILE).info().mtime_ns, cls.stored(folder)
            try:
                manifest = cls._read(folder)
                listed = [x for x in manifest.checksums.items() if only is None or x[0] in only]
                return manifest, {name: cls._read_file(folder, name, sha) for name, sha in listed}
            except (DienError, FileNotFoundError):
                # A folder that is replaced meanwhile looks damaged. If it was, read it again.
                if before == ((folder / cls.FILE).info().mtime_ns, cls.stored(folder)):
                    raise

    @classmethod
    def with_files(cls, files: Mapping[str, bytes], /, **fields: object) -> dict[str, bytes]:
        """The files, and a new manifest for them."""
        checksums = {name: checksum(data) for name, data in files.items()}
        fields |= {"format_version": cls.VERSION, "checksums": checksums}
        stored = cls.model_validate(fields).model_dump(mode="json")
        stored["manifest_checksum"] = _checksum_of_fields(stored)
        return {**files, cls.FILE: json.dumps(stored, indent=2).encode() + b"\n"}

    @classmethod
    def _read(cls, folder: Location) -> Self:
        if not folder.exists():
            raise DienError(f"The {cls.KIND} {folder} does not exist. Check the path.")
        if not (folder / cls.FILE).is_file():
            raise DienError(
                f"{folder} is not a {cls.KIND}: it holds no {cls.FILE}. "
                f"Give the folder that `{cls.MADE_BY}` wrote."
            )
        try:
            fields = json.loads((folder / cls.FILE).read_bytes())
            if fields["format_version"] > cls.VERSION:
                raise DienError(
                    f"The {cls.KIND} {folder} has format version {fields['format_version']}, and "
                    f"this release reads up to version {cls.VERSION}. Upgrade dien-batch."
                )
            if fields.pop("manifest_checksum") != _checksum_of_fields(fields):
                raise cls._damaged(folder, f"{cls.FILE} was changed after it was written")
            listed = fields["checksums"]
            fields = cls.UPGRADE(fields, lambda name: cls._read_file(folder, name, listed[name]))
            return cls.model_validate(fields)
        except ValidationError as error:
            raise cls._damaged(folder, f"in {cls.FILE}, {first_problem(error)}") from error
        except (ValueError, KeyError, TypeError) as error:
            raise cls._damaged(folder, f"{cls.FILE} is not a valid manifest") from error

    @classmethod
    def _read_file(cls, folder: Location, name: str, expected: str) -> bytes:
        if (data := _read_if_intact(folder / name, expected)) is not None:
            return data
        # Just after a commit, the file may still be staged, or be moved into the folder right now.
        for place in (staged_folder(folder, cls.stored(folder)), folder):
            if (data := _read_if_intact(place / name, expected)) is not None:
                return data
        problem = "does not match its checksum" if (folder / name).is_file() else "is missing"
        raise cls._damaged(folder, f"{name} {problem}")

    @classmethod
    def _damaged(cls, folder: Location, cause: str) -> DienError:
        return DienError(
            f"The {cls.KIND} {folder} is damaged: {cause}. "
            f"Copy it again, or make a new one with `{cls.MADE_BY}`."
        )


def staged_folder(folder: Location, manifest: Mapping[str, Any]) -> Location:
    """Where a manifest's files wait until they are moved into the folder itself."""
    return folder / MODEL_WORK / f"files-{_checksum_of_fields(manifest)[:16]}"


def is_part_of_a_model(file: Location) -> bool:
    manifests = {name: _stored(file.parent / name) for name in _MANIFESTS}
    return any(file.name in (name, *x["checksums"]) for name, x in manifests.items() if x)


def _stored(file: Location) -> dict[str, Any]:
    fields = file.read_json()
    is_ours = {"format_version", "manifest_checksum"} <= fields.keys()
    return fields if is_ours and isinstance(fields.get("checksums"), dict) else {}


def _read_if_intact(file: Location, expected: str) -> bytes | None:
    with suppress(ChecksumError, FileNotFoundError):
        if not (info := file.info()).is_file:
            return None
        if file.name.endswith(_MAPPED) and info.size > _MAPPED_BYTES and os.name == "posix":
            return map_checked(file, expected)
        if checksum(data := file.read_bytes()) == expected:
            return data
    return None


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _checksum_of_fields(fields: Mapping[str, object]) -> str:
    return checksum(json.dumps(fields, sort_keys=True).encode())
