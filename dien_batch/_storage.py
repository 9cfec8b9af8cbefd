"""Files and folders on a local disk or behind a URI, through Arrow's file systems."""

import os
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from dien_batch._errors import DienError

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Location:
    """A path with its file system. It pickles, so it can be sent to workers."""

    filesystem: fs.FileSystem
    path: str
    scheme: str = ""

    @classmethod
    def parse(cls, where: PathLike) -> "Location":
        text = os.fspath(where)
        if not text:
            raise DienError("A path is empty. Is a shell variable unset?")
        if "://" not in text:
            return cls(
                fs.LocalFileSystem(), Path(os.path.abspath(os.path.expanduser(text))).as_posix()
            )
        try:
            filesystem, path = fs.FileSystem.from_uri(text)
        except (pa.ArrowException, OSError) as error:
            raise DienError(f"Cannot open {text}: {error}") from error
        return cls(filesystem, path.rstrip("/"), text.partition("://")[0] + "://")

    def __str__(self) -> str:
        return self.scheme + self.path

    def __truediv__(self, name: str) -> "Location":
        return self.at(posixpath.join(self.path, name))

    def at(self, path: str) -> "Location":
        """Another path on the same file system."""
        return Location(self.filesystem, path, self.scheme)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        return self.at(posixpath.dirname(self.path))

    def is_within(self, other: "Location") -> bool:
        """Whether this is `other`, or lies under it."""
        return f"{self}/".startswith(f"{str(other).rstrip('/')}/")

    def info(self) -> fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return self.info().type != fs.FileType.NotFound

    def is_file(self) -> bool:
        return self.info().is_file

    def entries(self, recursive: bool = False) -> list[fs.FileInfo]:
        """What a folder holds, in path order; nothing if it does not exist."""
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        return sorted(self.filesystem.get_file_info(selector), key=lambda entry: entry.path)

    def read_bytes(self) -> bytes:
        with self.filesystem.open_input_file(self.path) as file:
            return file.read()

    @contextmanager
    def create(self) -> Iterator[pa.NativeFile]:
        """Write a file that appears whole or not at all, even with two writers at once."""
        self.parent.make_folder()
        temporary = self.parent / f".{uuid.uuid4().hex}.tmp"
        try:
            with self.filesystem.open_output_stream(temporary.path, compression=None) as stream:
                yield stream
            temporary.move_to(self)
        finally:
            temporary.delete()

    def write_bytes(self, data: bytes) -> None:
        with self.create() as stream:
            stream.write(data)

    def make_folder(self) -> None:
        self.filesystem.create_dir(self.path)

    def move_to(self, target: "Location") -> None:
        self.filesystem.move(self.path, target.path)

    def delete(self) -> None:
        """Remove a file, if it is there."""
        with suppress(FileNotFoundError):
            self.filesystem.delete_file(self.path)

    def delete_folder(self) -> None:
        """Remove a folder and all that it holds, if it is there."""
        with suppress(FileNotFoundError):
            self.filesystem.delete_dir(self.path)
