"""An output that is a folder. One file in it, its index, says which others are the result."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.output._claim import Claim, overtaken
from dien_batch.output._inputs import InputTable, require_apart, require_outside_results
from dien_batch.output._swap import remove_copies, swapped

LOST_AND_FOUND = "lost+found"
"""A freshly formatted volume holds this folder, and still counts as empty."""
# An input's glob is matched against these names, to see whether it would read the output's files.
_TYPICAL_FILES = "items.parquet", "part-00000.parquet"


@dataclass(frozen=True)
class OutputFolder(ABC):
    """The steps of writing a folder. Each may be killed midway, or repeated by a runner."""

    folder: Location
    overwrite: bool

    @property
    @abstractmethod
    def index(self) -> str:
        """The name of the index. Replacing that file commits a result."""

    @abstractmethod
    def earlier_result(self, claim: Claim) -> str | None:
        """Name what needs --overwrite, as in "a bundle". Refuse a folder with foreign files."""

    @abstractmethod
    def has_published(self, claim: Claim) -> bool:
        """Whether the present result is this attempt's."""

    @abstractmethod
    def settle(self, folder: Location, claim: Claim) -> None:
        """Make `folder`, the output or a copy of it, hold just the files that its index names."""

    def has_reusable_work(self) -> bool:
        """Whether to keep the claim after a failure, for a rerun."""
        return True

    def require_apart(self, inputs: Iterable[InputTable | None]) -> None:
        places = [self.folder, *(self.folder / name for name in _TYPICAL_FILES)]
        require_apart(places, inputs, "--output")

    def check(self, claim: Claim) -> None:
        """Refuse, before any work, a folder that the command must not or cannot write."""
        if self.folder.is_file():
            raise DienError(f"{self.folder} is a file. Give a folder as --output.")
        require_outside_results(self.folder, "--output")
        if (result := self.earlier_result(claim)) and not self.overwrite:
            raise DienError(f"{self.folder} already holds {result}. Add --overwrite to replace it.")
        self.folder.require_writable()

    @contextmanager
    def claimed(self, claim: Claim, is_published_elsewhere: bool = False) -> Iterator[None]:
        """Hold the output for one attempt. However that ends, leave a whole result there.

        Args:
            is_published_elsewhere: whether workers go on if this process is interrupted.
        """
        self.check(claim)
        new_folders = self.folder.missing_folders()
        try:
            claim.take()
        except OSError:
            self._clear_after_failure(claim, new_folders)
            raise
        try:
            self.folder.clear_temporaries()
            self.repair(claim)
            claim.discard_others()
            yield
        except (DienError, OSError):
            self.repair(claim)
            # If a worker dies just after publishing, Dask repeats steps whose files are gone.
            # They fail, but the result is complete.
            if self.has_published(claim):
                claim.clear()
                return
            was_overtaken = claim.claimant() != claim.attempt
            self._clear_after_failure(claim, new_folders)
            if was_overtaken:  # that is the real cause of the error
                raise overtaken(self.folder) from None
            raise
        except BaseException:  # such as Ctrl-C
            if not is_published_elsewhere:
                self.repair(claim)
                self._clear_after_failure(claim, new_folders)
            raise

    def commit(
        self, claim: Claim, index: bytes, add: Callable[[Location], None] = lambda _: None
    ) -> None:
        """Replace the index: in a copy that is then swapped in or, failing that, in place.

        Args:
            add: puts into the folder what must be there before the index names it.
        """

        def commit_in(folder: Location) -> None:
            (claim.own / self.index).write_bytes(index)
            claim.require()
            add(folder)
            (claim.own / self.index).move_to(folder / self.index)
            self.settle(folder, claim)

        with suppress(OSError), swapped(self.folder, claim.folder.name) as copy:
            commit_in(copy)
        if not self.has_published(claim):
            commit_in(self.folder)

    def repair(self, claim: Claim) -> None:
        """Finish or undo a commit that was stopped, whichever attempt it belonged to."""
        if not claim.is_anothers():
            (claim.own / self.index).delete()  # so that no repeat of this attempt commits meanwhile
            remove_copies(self.folder)
        self.settle(self.folder, claim)

    def finish(self, claim: Claim) -> None:
        """Clear up after a commit."""
        self.repair(claim)
        claim.clear()

    def _clear_after_failure(self, claim: Claim, new_folders: list[Location]) -> None:
        if claim.claimant() is None or not self.has_reusable_work():
            claim.clear()
        for folder in new_folders:
            folder.delete_if_empty()
