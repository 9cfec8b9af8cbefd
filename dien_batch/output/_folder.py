"""An output that is a folder. One file in it, its index, says which others are the result."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.output._claim import Claim
from dien_batch.output._inputs import Input, require_apart
from dien_batch.output._swap import remove_twins, swapped

# By these names a glob is tried, to tell whether it would take files of the output.
_TYPICAL_FILES = "items.parquet", "part-00000.parquet"


@dataclass(frozen=True)
class OutputFolder(ABC):
    """A command may be killed in any of these calls, and a runner may repeat them."""

    folder: Location
    overwrite: bool

    @property
    @abstractmethod
    def index(self) -> str:
        """The name of the file that commits a result."""

    @abstractmethod
    def earlier_result(self, claim: Claim) -> str | None:
        """What only --overwrite may replace, as in "a bundle". It refuses what is not ours."""

    @abstractmethod
    def has_published(self, claim: Claim) -> bool: ...

    @abstractmethod
    def settle(self, folder: Location, claim: Claim) -> None:
        """Make the folder, or its twin, hold the result that its index names, and no other."""

    def has_reusable_work(self) -> bool:
        """Whether to keep the claim after a failure, for a rerun."""
        return True

    def require_apart(self, inputs: Iterable[Input | None]) -> None:
        places = [self.folder, *(self.folder / name for name in _TYPICAL_FILES)]
        require_apart(places, inputs, "--output")

    def check(self, claim: Claim) -> None:
        """Refuse, before any work, a folder that the command must not or cannot write."""
        if self.folder.is_file():
            raise DienError(f"{self.folder} is a file. Give a folder as --output.")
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
        new_folders, is_taken = self.folder.missing_folders(), False
        try:
            claim.take()
            is_taken = True
            self.folder.clear_temporaries()
            self.repair(claim)
            claim.discard_others()
            yield
        except BaseException as error:
            is_failure = isinstance(error, DienError | OSError)
            if is_published_elsewhere and not is_failure:
                raise
            if self._recover(claim, is_failure, is_taken):
                return
            for folder in new_folders:
                folder.delete_if_empty()
            raise

    def commit(
        self, claim: Claim, index: bytes, add: Callable[[Location], None] = lambda _: None
    ) -> None:
        """Replace the index, in a twin of the folder if it can be swapped, and else in place.

        Args:
            add: puts into the folder what must be there before the index names it.
        """

        def commit_in(folder: Location) -> None:
            (claim.own / self.index).write_bytes(index)
            claim.require()
            add(folder)
            (claim.own / self.index).move_to(folder / self.index)
            self.settle(folder, claim)

        with suppress(OSError), swapped(self.folder) as twin:
            commit_in(twin)
        if not self.has_published(claim):
            commit_in(self.folder)

    def repair(self, claim: Claim) -> None:
        """Finish or undo a commit that was stopped, whichever attempt it belonged to."""
        if not claim.is_anothers():
            (claim.own / self.index).delete()  # so that no repeat of this attempt commits meanwhile
            remove_twins(self.folder)
        self.settle(self.folder, claim)

    def finish(self, claim: Claim) -> None:
        self.repair(claim)
        claim.clear()

    def _recover(self, claim: Claim, is_failure: bool, is_taken: bool) -> bool:
        """After an error. Returns whether it came so late that the result is published anyway."""
        self.repair(claim)
        # For a worker that dies just after publishing, Dask repeats steps whose files are gone.
        if is_failure and self.has_published(claim):
            claim.clear()
            return True
        try:
            if is_failure and is_taken:
                claim.require()  # if a later job took over, that is the cause to report
        finally:
            if claim.claimant() is None or not self.has_reusable_work():
                claim.clear()
        return False
