"""An output that is one file, such as a report. A single rename commits it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch._formats import is_part_of_a_model
from dien_batch._storage import Location
from dien_batch.output._claim import overtaken_if_removed
from dien_batch.output._inputs import InputTable, require_apart, require_outside_results


@dataclass(frozen=True)
class OutputFile:
    """It needs no `Claim`: a later writer takes over by deleting the temporary file."""

    file: Location
    overwrite: bool
    flag: str = "--output"
    """What messages call the output."""

    def check(self, inputs: Iterable[InputTable | None] = ()) -> None:
        """Refuse, before any work, a file that the command must not or cannot write."""
        file = self.file
        require_apart([file], inputs, self.flag)
        require_outside_results(file, self.flag)
        if file.exists() and not file.is_file():
            raise DienError(f"{file} is a folder. Give a file name as {self.flag}.")
        if is_part_of_a_model(file):
            raise DienError(f"{file} belongs to a run or a bundle. Choose another {self.flag}.")
        if file.exists() and not self.overwrite:
            raise DienError(f"{file} already exists. Add --overwrite to replace it.")
        file.require_writable()

    @contextmanager
    def create(self) -> Iterator[pa.NativeFile]:
        self.file.parent.clear_temporaries(of=self.file.name)
        with overtaken_if_removed(self.file), self.file.create() as stream:
            yield stream

    def write_bytes(self, data: bytes) -> None:
        with self.create() as stream:
            stream.write(data)
