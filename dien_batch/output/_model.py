"""Writing a run or a bundle. Its manifest is the index, and names each file by its checksum.

The files are staged in a hidden folder that is named after the new manifest. Once the manifest is
committed they are moved into the model's folder. Meanwhile a reader looks in both places.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch._formats import MODEL_WORK, Manifest, staged_folder
from dien_batch._storage import Location
from dien_batch.output._claim import Claim
from dien_batch.output._folder import LOST_AND_FOUND, OutputFolder
from dien_batch.output._inputs import InputTable

_OUTDATED = "outdated.json"  # lists the earlier model's files that the new one does not have
_STAGED = "staged.json"  # a copy of the new manifest, to tell whether it was committed


@dataclass(frozen=True)
class _ModelFolder(OutputFolder):
    """The folder of a run or a bundle. Files that no manifest lists are the user's, and stay."""

    kind: type[Manifest]

    @property
    def index(self) -> str:
        return self.kind.FILE

    @property
    def first_fingerprint(self) -> str:
        """The fingerprint of a claim that found no model. Its rerun needs no --overwrite."""
        return f"the first {self.kind.KIND}"

    def fingerprint(self) -> str:
        earlier = Claim.stored(self.folder / MODEL_WORK).get("fingerprint")
        is_first = earlier == self.first_fingerprint or not self.kind.is_in(self.folder)
        return self.first_fingerprint if is_first else f"a later {self.kind.KIND}"

    def earlier_result(self, claim: Claim) -> str | None:
        kind, has_model = self.kind, self.kind.is_in(self.folder)
        for name in (entry.base_name for entry in self.folder.entries()):
            if name == kind.CHECKPOINT and not claim.resumed:
                raise DienError(
                    f"{self.folder} holds {name!r}, which this release of dien-batch did not write "
                    "and will not replace. Move it away, or choose another --output."
                )
            if not (has_model or name.startswith(".") or name in (kind.CHECKPOINT, LOST_AND_FOUND)):
                raise DienError(
                    f"{self.folder} is not empty and not a {kind.KIND}: it holds {name!r}, and no "
                    f"{kind.FILE} of ours. dien-batch did not write it, so choose another --output."
                )
        # With a checkpoint, training decides later whether it resumes or needs --overwrite.
        is_rerun = claim.fingerprint == self.first_fingerprint or self.has_reusable_work()
        return None if is_rerun else f"a {kind.KIND}"

    def has_reusable_work(self) -> bool:
        return bool(self.kind.CHECKPOINT and (self.folder / self.kind.CHECKPOINT).is_file())

    def has_published(self, claim: Claim) -> bool:
        staged = (claim.own / _STAGED).read_json()
        return bool(staged) and staged == self.kind.stored(self.folder)

    def settle(self, folder: Location, claim: Claim) -> None:
        manifest = self.kind.stored(folder)
        if not manifest:
            return
        staged = staged_folder(folder, manifest)
        names = [entry.base_name for entry in staged.entries() if entry.base_name[0] != "."]
        outdated = (staged / _OUTDATED).read_json().get("names", [])
        if claim.is_anothers():  # checked after the listing, so no listed file is a later job's
            return
        with suppress(FileNotFoundError):  # a later job has taken over, and finishes this
            for name in outdated:
                # Unlike a deletion, a move into this folder fails once a later job has removed it.
                if (folder / name).is_file():
                    (folder / name).move_to(staged / ".outdated")
            (staged / _OUTDATED).delete()
            for name in sorted(set(names) - {_OUTDATED}):
                (staged / name).move_to(folder / name)


@dataclass(frozen=True)
class ModelWriter:
    """Writes checkpoints, and then the model, to a folder that `writing_model` has claimed."""

    _output: _ModelFolder
    _claim: Claim

    @property
    def folder(self) -> Location:
        return self._output.folder

    @contextmanager
    def checkpoint(self) -> Iterator[pa.NativeFile]:
        """Replace the checkpoint, which stays until the model is published."""
        name = self._output.kind.CHECKPOINT
        with (self._claim.own / name).create() as stream:
            yield stream
        self._claim.require()
        (self._claim.own / name).move_to(self.folder / name)

    def publish(self, files: Mapping[str, bytes]) -> None:
        """Make `files` the model: those from `Manifest.with_files`, and any unlisted ones."""
        output, claim, kind = self._output, self._claim, self._output.kind
        staged = staged_folder(self.folder, json.loads(index := files[kind.FILE]))
        earlier = {*kind.stored(self.folder).get("checksums", ()), *kind.UNLISTED}
        present = (entry.base_name for entry in self.folder.entries())
        outdated = {"names": sorted(earlier.intersection(present) - files.keys())}
        claim.require()
        for name, data in {**files, _OUTDATED: json.dumps(outdated).encode()}.items():
            (claim.own / _STAGED if name == kind.FILE else staged / name).write_bytes(data)
        output.commit(claim, index)
        output.finish(claim)


@contextmanager
def writing_model(
    kind: type[Manifest],
    folder: Location,
    overwrite: bool,
    inputs: Iterable[InputTable | None] = (),
) -> Iterator[ModelWriter]:
    """Claim a folder for a model. Enter it before any work, so that a bad folder fails early."""
    output = _ModelFolder(folder, overwrite, kind)
    output.require_apart(inputs)
    claim = Claim.open(folder / MODEL_WORK, output.fingerprint())
    with output.claimed(claim):
        yield ModelWriter(output, claim)
