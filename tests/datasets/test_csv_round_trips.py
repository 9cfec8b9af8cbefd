"""Random tables, written in random dialects and then damaged, come back whole or accounted for."""

import csv
import io
import random
import re
from datetime import datetime, timedelta

import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from dien_batch.cli import main

from helpers import flags

WORDS = [
    "Pan",
    "café",
    "a, b",
    "x;y",
    "p|q",
    "a\tb",
    'the "Pro"',
    '27"',
    "a\nb",
    "C:\\shop",
    "it's",
]
VALUES = {
    "item_id": lambda rng: rng.choice(["007", "A1", "12", "9" * 20]),
    "title": lambda rng: " ".join(rng.choices(WORDS, k=rng.randint(1, 3))),
    "color": lambda rng: rng.choice(["red", "rosé", "NA"]),
    "count": lambda rng: rng.randint(-5, 10**6),
    "price": lambda rng: rng.choice([rng.random(), rng.randrange(9999) / 100]),
    "time": lambda rng: datetime(2024, 1, 1) + timedelta(seconds=rng.randrange(10**8)),
}


def with_csv(table, separator, quote_all, escape):
    text = io.StringIO()
    quoting = csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
    dialect = {"delimiter": separator, "escapechar": escape, "doublequote": not escape}
    writer = csv.writer(text, lineterminator="\n", quoting=quoting, **dialect)
    writer.writerows([table, *zip(*table.values(), strict=True)])
    return text.getvalue()


def with_pandas(table, separator, quote_all, escape):
    quoting = csv.QUOTE_NONNUMERIC if quote_all else csv.QUOTE_MINIMAL
    dialect = {"sep": separator, "escapechar": escape, "doublequote": not escape}
    return pd.DataFrame(table).to_csv(index=False, lineterminator="\n", quoting=quoting, **dialect)


def with_polars(table, separator, quote_all, escape):
    style = "always" if quote_all else "necessary"
    return pl.DataFrame(table).write_csv(separator=separator, quote_style=style)


def random_file(rng, write):
    """A table, its file, the flags that describe that, and the kinds of bad lines put in."""
    rows = rng.randint(5, 25)
    names = ["user_id", *rng.sample(list(VALUES), rng.randint(2, 5))]
    table = {"user_id": [str(n) for n in range(rows)]}
    for name in names[1:]:
        gaps = rng.choice([0, 0.3])
        table[name] = [VALUES[name](rng) if rng.random() > gaps else None for _ in range(rows)]
    separator = rng.choice(",;\t|")
    escape = "\\" if write is not with_polars and rng.random() < 0.2 else None
    text = write(table, separator, rng.random() < 0.3, escape)

    # Only a row starts with a number, so that no line is put into a quoted value.
    records, damage = re.split(r'(?<=\n)(?="?\d+"?[,;\t|])', text), []
    for kind in rng.choices(["short", "opening", "closing"], k=rng.choice([0, 0, 1, 2, 3])):
        cells = ["0"] * len(names)
        if kind == "short":
            cells = cells[: rng.randint(1, len(names) - 1 - ("short" in damage))]
        else:
            cells[1] = '"stray' if kind == "opening" else 'stray"'
        if kind != "closing" or "opening" in damage:
            records.insert(rng.randint(1, len(records)), separator.join(cells) + "\n")
            damage.append(kind)

    padding = separator * (len(names) - 2)
    title = rng.choice(["", "", "Events, 2024\n\n", f"Report{separator}Events{padding}\n"])
    text = (title + "".join(records)).replace("\n", rng.choice(["\n", "\r\n", "\r"]))
    encoding = rng.choice(["utf-8", "utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-be"])
    given = {"escape": escape, "encoding": None if "8" in encoding else encoding}
    return table, text.encode(encoding), given, damage


def check(seed, write, folder):
    """Assert that one random file is read exactly, or refused for cause. True if it was read."""
    rng = random.Random(seed)
    table, data, given, damage = random_file(rng, write)
    (folder / "in.csv").write_bytes(data)
    is_told = not given["encoding"] or rng.random() < 0.8
    words = flags(**given | ({} if is_told else {"encoding": None}), output=folder / "out.parquet")
    command = ["prepare", "csv", str(folder / "in.csv"), "--overwrite", *words]
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    context = seed, data, result.output

    if result.exit_code:
        message = result.output.partition("Error: ")[2]
        if "--encoding" in message:
            assert not is_told, context
        elif "opening" not in damage:  # a healthy value may look like rows, and one flag reads it
            assert "look like rows" in message, context
            result = CliRunner().invoke(main, [*command, "--quote", '"'], catch_exceptions=False)
            assert result.exit_code == 0, (*context, result.output)
        else:
            assert "quote" in message, context
    if result.exit_code == 0:
        assert pq.read_table(folder / "out.parquet").to_pydict() == table, context
        left_out = re.search(r"Left out (\d+)", result.output)
        assert (int(left_out[1]) if left_out else 0) == len(damage), context
        lines = data.decode(given["encoding"] or "utf-8").splitlines()
        assert f"Read {len(lines)} lines" in result.output, context
    return result.exit_code == 0


@pytest.mark.parametrize("write", [with_csv, with_pandas, with_polars])
def test_a_table_comes_back_or_is_refused_with_the_cause(write, tmp_path):
    assert sum(check(f"{write.__name__} {n}", write, tmp_path) for n in range(40)) > 15
