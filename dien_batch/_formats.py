"""What runs and bundles share: a folder of files under a versioned manifest with checksums."""

import hashlib
import json
from collections.abc import Mapping
from typing import ClassVar, Self

from pydantic import ValidationError

from dien_batch._config import Settings, first_problem
from dien_batch._errors import DienError
from dien_batch._storage import Location


class Manifest(Settings):
    """The JSON file that describes a stored folder. It is written last."""

    KIND: ClassVar[str]
    FILE: ClassVar[str]
    VERSION: ClassVar[int]
    MADE_BY: ClassVar[str]

    format_version: int
    checksums: dict[str, str]
    """The SHA-256 of each other file in the folder."""

    @classmethod
    def read(cls, folder: Location) -> Self:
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
            return cls.model_validate(fields)
        except ValidationError as error:
            raise cls._damaged(folder, f"in {cls.FILE}, {first_problem(error)}") from error
        except (ValueError, KeyError, TypeError) as error:
            raise cls._damaged(folder, f"{cls.FILE} is not a valid manifest") from error

    def read_files(self, folder: Location) -> dict[str, bytes]:
        files = {}
        for name, expected in self.checksums.items():
            if not (folder / name).is_file():
                raise self._damaged(folder, f"{name} is missing")
            files[name] = (folder / name).read_bytes()
            if checksum(files[name]) != expected:
                raise self._damaged(folder, f"{name} does not match its checksum")
        return files

    @classmethod
    def check_destination(cls, folder: Location, overwrite: bool) -> None:
        """Refuse, before any work is done, a folder that `write` must not touch."""
        if folder.is_file():
            raise DienError(f"{folder} is a file. Give a new folder as --output.")
        if not folder.entries():
            return
        if not (folder / cls.FILE).is_file():
            raise DienError(f"{folder} is not empty and not a {cls.KIND}. Choose another --output.")
        if not overwrite:
            raise DienError(f"{folder} already holds a {cls.KIND}. Add --overwrite to replace it.")

    @classmethod
    def write(cls, folder: Location, files: Mapping[str, bytes], **fields: object) -> Self:
        """Write all files aside first, so that a full disk spares what the folder held."""
        checksums = {name: checksum(data) for name, data in files.items()}
        manifest = cls.model_validate(
            {"format_version": cls.VERSION, "checksums": checksums, **fields}
        )
        stored = manifest.model_dump(mode="json")
        stored["manifest_checksum"] = _checksum_of_fields(stored)
        files = {**files, cls.FILE: json.dumps(stored, indent=2).encode() + b"\n"}
        staging = folder / ".unfinished"
        try:
            for name, data in files.items():
                (staging / name).write_bytes(data)
            for name in files:
                (staging / name).move_to(folder / name)
        finally:
            staging.delete_folder()
        return manifest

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
