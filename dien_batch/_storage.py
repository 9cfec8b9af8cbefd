"""Files and folders on a local disk or behind a URI, through Arrow's file systems."""

import glob
import json
import os
import posixpath
import re
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import pyarrow as pa
from pyarrow import fs

from dien_batch._errors import DienError, DienOSError

PathLike = str | os.PathLike[str]
_OBJECT_STORES = ("gs://", "s3://")
_GCS = "gs://"
_SCHEMES = {"gcs": "gs", "s3a": "s3"}
_FIRST_ANSWER_SECONDS = 10


@dataclass(frozen=True)
class Location:
    """A file or a folder. It holds only text, so it carries no credentials to the workers."""

    origin: str
    """Such as "gs://bucket"; empty for the local disk."""
    path: str
    """The path within Arrow's file system, which on an object store starts with the bucket."""

    @classmethod
    def parse(cls, where: PathLike) -> "Location":
        if not isinstance(where, str | os.PathLike):
            raise DienError(f"A path is needed here, not a {type(where).__name__}.")
        text = re.sub("^file:(//|(?=/))", "", os.fspath(where))  # Hadoop writes file:/path
        if not text:
            raise DienError("A path is empty. Is a shell variable unset?")
        if re.search("[\ud800-\udfff]", text):  # Python's stand-ins for bytes that are not UTF-8
            raise _not_utf8(text)
        scheme, is_uri, rest = text.partition("://")
        if not is_uri:
            path = Path(os.path.expanduser(text)).absolute()
            # After a link, `..` is the parent of the link's target.
            return cls("", (path.resolve() if ".." in path.parts else path).as_posix())
        # The path is taken as it is: in an object's name, `?`, `#` and `%` are plain characters.
        host, *names = rest.split("/")
        origin = f"{_SCHEMES.get(scheme, scheme)}://{host}"
        return cls(origin, posixpath.join(_connect(origin)[1], *filter(None, names)))

    def __str__(self) -> str:
        if not self.origin:
            return self.path
        return f"{self.origin}/{self.path.removeprefix(_connect(self.origin)[1]).lstrip('/')}"

    def __truediv__(self, name: str) -> "Location":
        return self.at(posixpath.join(self.path, name))

    def at(self, path: str) -> "Location":
        """Another path on the same file system."""
        return Location(self.origin, path.rstrip("/") or "/")

    @property
    def filesystem(self) -> fs.FileSystem:
        if self.origin.startswith(_GCS):
            _require_gcs_answer(self.origin)
        return _connect(self.origin)[0]

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        return self.at(posixpath.dirname(self.path))

    def real_path(self) -> Path:
        """The local path, with all links resolved."""
        return Path(os.path.realpath(self.path))

    def is_within(self, other: "Location") -> bool:
        """Whether this is `other` or lies under it, even through links or mounts."""
        if self.origin or other.origin:
            return f"{str(self).rstrip('/')}/".startswith(f"{str(other).rstrip('/')}/")
        given, real, top = Path(self.path), self.real_path(), other.real_path()
        if not top.exists():
            return real.is_relative_to(top)
        above = {given, *given.parents, *real.parents}
        return any(os.path.exists(path) and path.samefile(top) for path in above)

    def require_writable(self) -> None:
        """Refuse, before any work, a folder in which no file can be made. It need not exist yet."""
        folder = self.parent if self.is_file() else self
        while not (folder.origin or os.path.lexists(folder.path)):
            folder = folder.parent
        probe = folder._temporary(of="")
        try:
            self.filesystem.open_output_stream(probe.path).close()
            probe.delete()
        except OSError as error:
            raise DienOSError(
                f"Cannot write to {self}: {_cause(error)}. Check {folder}, or choose another place."
            ) from error

    def info(self) -> fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return self.info().type != fs.FileType.NotFound

    def is_file(self) -> bool:
        return self.info().is_file

    def entries(self, recursive: bool = False) -> list[fs.FileInfo]:
        """What a folder holds, in path order; nothing if it does not exist."""
        # On Cloud Storage, Arrow lists only the folders that have a marker object. Few do.
        on_gcs = self.origin.startswith(_GCS)
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive or on_gcs)
        found = self.filesystem.get_file_info(selector)
        try:
            found.sort(key=lambda entry: entry.path)
        except UnicodeDecodeError as error:
            raise _not_utf8(os.fsdecode(error.object)) from error
        if not on_gcs:
            return found
        found = sorted(_with_folders(found, self.path), key=lambda entry: entry.path)
        return [entry for entry in found if recursive or posixpath.dirname(entry.path) == self.path]

    def read_bytes(self) -> bytes:
        with self.filesystem.open_input_file(self.path) as file:
            return file.read()

    def read_json(self) -> dict[str, Any]:
        """Empty if the file is missing, or holds no JSON object."""
        try:
            return dict(json.loads(self.read_bytes())) if self.is_file() else {}
        except (FileNotFoundError, ValueError, TypeError):
            return {}

    @contextmanager
    def create(self) -> Iterator[pa.NativeFile]:
        """Write a file that appears whole or not at all, even with two writers at once."""
        # On an object store, write locally and upload: that is atomic, and a move there is slow.
        uploads = self.origin.startswith(_OBJECT_STORES)
        folder = Location.parse(tempfile.gettempdir()) if uploads else self.parent
        temporary = folder._temporary(of=self.name)
        try:
            self.parent.make_folder()
            with temporary.filesystem.open_output_stream(temporary.path, compression=None) as out:
                yield out
            if uploads:
                fs.copy_files(temporary.path, self.path, temporary.filesystem, self.filesystem)
                temporary.delete()
            else:
                temporary.move_to(self)
        except BaseException as error:
            with suppress(OSError):
                temporary.delete()
            # A `DienError` already names its cause, such as another file that the caller writes.
            if isinstance(error, OSError) and not isinstance(error, DienError):
                raise DienOSError(
                    f"Cannot write {self}: {_cause(error)}. Check your rights and the free space "
                    "there."
                ) from error
            raise

    def write_bytes(self, data: bytes) -> None:
        with self.create() as stream:
            stream.write(data)

    def clear_temporaries(self, of: str | None = None) -> None:
        """Remove what a killed `create` left in this folder, for the file `of` or for any."""
        if not self.origin:  # an upload leaves nothing behind
            pattern = f"{'.dien-' if of is None else _temporary_prefix(of)}*.tmp"
            for name in glob.glob(pattern, root_dir=self.path):
                (self / name).delete()

    def missing_folders(self) -> list["Location"]:
        """The local folders that `make_folder` would create, from this one upwards."""
        if self.origin or os.path.lexists(self.path):
            return []
        return [self, *self.parent.missing_folders()]

    def make_folder(self) -> None:
        # An object store has no folders, and Arrow would leave a marker object for each.
        if not self.origin.startswith(_OBJECT_STORES):
            self.filesystem.create_dir(self.path)

    def move_to(self, target: "Location") -> None:
        self.filesystem.move(self.path, target.path)

    def copy_to(self, target: "Location") -> None:
        """Copy a file that will never change. On a local disk, this makes a hard link."""
        if self.origin:
            self.filesystem.copy_file(self.path, target.path)
            return
        target.parent.make_folder()
        try:
            os.link(self.path, target.path)
        except OSError:  # the name is taken, or the file system has no hard links
            with open(self.path, "rb") as file, target.create() as stream:
                stream.upload(file)

    def delete(self) -> None:
        """Remove a file, if it is there."""
        with suppress(FileNotFoundError):
            self.filesystem.delete_file(self.path)

    def delete_folder(self) -> None:
        """Remove a folder and all that it holds, if it is there."""
        try:
            self.filesystem.delete_dir(self.path)
        except OSError:  # not always a FileNotFoundError, on an object store
            if self.exists():
                raise

    def delete_if_empty(self) -> None:
        with suppress(OSError):
            if not self.origin:
                os.rmdir(self.path)
            elif not self.entries():
                self.delete_folder()  # which removes the folder's marker object

    def _temporary(self, of: str) -> "Location":
        return self / f"{_temporary_prefix(of)}{uuid.uuid4().hex[:24]}.tmp"


def _temporary_prefix(name: str) -> str:
    return f".dien-{zlib.crc32(name.encode()):08x}"


def _not_utf8(path: str) -> DienError:
    return DienError(f"A name is not UTF-8: {path}. Rename it.")


def _cause(error: OSError) -> object:
    return os.strerror(error.errno) if error.errno else error


def _with_folders(objects: list[fs.FileInfo], root: str) -> list[fs.FileInfo]:
    """The objects under `root`, and the folders that their names imply."""
    folders = {entry.path for entry in objects if not entry.is_file}
    for entry in objects:
        folder = posixpath.dirname(entry.path)
        while len(folder) > len(root) and folder not in folders:
            folders.add(folder)
            folder = posixpath.dirname(folder)
    files = [entry for entry in objects if entry.is_file]
    return files + [fs.FileInfo(folder, fs.FileType.Directory) for folder in folders]


@cache
def _connect(origin: str) -> tuple[fs.FileSystem, str]:
    """An origin's file system, and the path of its root there."""
    if not origin:
        return fs.LocalFileSystem(), "/"
    try:
        filesystem, root = fs.FileSystem.from_uri(_uri(origin))
    except (pa.ArrowException, OSError) as error:
        raise DienError(f"Cannot open {origin}: {error}. Check the URI.") from error
    return filesystem, root.rstrip("/") or "/"


def _uri(origin: str, **settings: object) -> str:
    """An origin with its file system's settings, as Arrow takes them."""
    # Google's own clients honor this variable, and Arrow does not.
    if origin.startswith(_GCS) and (emulator := os.environ.get("STORAGE_EMULATOR_HOST")):
        scheme, _, host = emulator.rpartition("://")
        settings |= {"scheme": scheme or "http", "endpoint_override": host}
        origin = origin.replace("://", "://anonymous@")
    return f"{origin}?{urlencode(settings)}" if settings else origin


@cache
def _require_gcs_answer(origin: str) -> None:
    """Fail quickly if Cloud Storage cannot be reached.

    Arrow takes missing credentials for an outage, and retries silently for 15 minutes. That suits
    a running job, so only this first request has a short limit.
    """
    uri = _uri(origin, retry_limit_seconds=_FIRST_ANSWER_SECONDS)
    impatient, bucket = fs.FileSystem.from_uri(uri)
    try:
        impatient.get_file_info(bucket)
    except OSError as error:
        if "OAuth2 access token" in str(error):
            raise DienError(
                f"Cannot open {origin}: this machine has no working Google credentials. Run "
                "`gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."
            ) from error
        if "Retry policy exhausted" in str(error):
            raise DienError(
                f"Cannot open {origin}: Cloud Storage does not answer. Check the network, and "
                "STORAGE_EMULATOR_HOST if it is set."
            ) from error
        # Any other error is fine: one may have access to a bucket's objects but not to the bucket.
