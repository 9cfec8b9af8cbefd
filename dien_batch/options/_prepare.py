"""The options of `prepare csv` and `prepare amazon`."""

from typing import Literal

from dien_batch._config import Settings
from dien_batch.options._flags import flag


class CsvOptions(Settings):
    """What the user says about CSV files. Whatever is None is inferred from them."""

    names: str | None = flag(None, "Name the columns, in place of any header.", "A,B,C")
    encoding: str = flag("utf-8", "Read the files in this encoding.", "NAME")
    separator: str | None = flag(None, "Split lines at this text. The usual ones are detected.")
    quote: Literal['"', "'", "none"] | None = flag(None, "Say which character encloses values.")
    escape: Literal["\\"] | None = flag(None, "Say that quotes in values follow a backslash.")
    skip_lines: int | None = flag(None, "Skip N lines at the top of each file.", "N", low=0)
    pad_short_lines: bool = flag(False, "Accept lines that omit their empty last values.")
    skip_bad_lines: bool = flag(False, "Leave out malformed lines, however many there are.")
    text: tuple[str, ...] = flag((), "Keep this column as text.", "COLUMN")
    number: tuple[str, ...] = flag((), "Read this column as numbers.", "COLUMN")
    null: tuple[str, ...] = flag((), "Read this word, and not the usual ones, as missing.", "WORD")
    decimal: Literal[".", ","] | None = flag(None, "Read numbers with this decimal mark.")
    date_format: str | None = flag(None, "Read dates in this format, such as %d/%m/%Y.", "FORMAT")

    @property
    def column_names(self) -> list[str] | None:
        return None if self.names is None else [name.strip() for name in self.names.split(",")]


class AmazonOptions(Settings):
    """How to split the Amazon reviews for evaluation."""

    negatives: int = flag(99, "Sample this many negatives per held-out review.", low=1)
    seed: int = flag(0, "Set the random seed of the sampling.", low=0)
    ranking: bool = flag(
        False,
        "Match published full-ranking results: keep a day's reviews in file order, and add the "
        "items' attributes.",
    )
    paper_protocol: bool = flag(
        False,
        "Match the DIEN paper's code: one target and one negative per user, and a 90/10 split of "
        "the users.",
    )
