"""Store a tiny run, bundle and scored table in the present formats, from generated data.

    python tests/support/store_formats.py tests/formats/N[-NAME]

A name that ends in `clicks` gets a click model, and any other a next-item model.
Do it once for each new format version or kind of model, and never change a folder afterwards.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from helpers import ITEMS, cli, replace, rich_tables, shop_tables, write

CONFIG = """
[features]
user_id = true
event = ["action", "dwell"]
text = ["title"]
number_buckets = 4
[model]
embedding_size = 4
state_width = 6
extractor_width = 5
evolution_steps = 4
max_history = 6
head_sizes = [6]
[training]
learning_rate = 0.05
scored_every = "1d"
"""


def store(folder):
    shop = shop_tables() | rich_tables()
    shown, events = shop["samples"], shop["events"]
    # Some items are popular, so that scores spread, and some have only their features.
    shop["events"] = replace(events, item_id=[events["item_id"].to_numpy() ** 2 // ITEMS])
    shop["samples"] = replace(shown, label=[shown["item_id"].to_numpy() % 3 == 0])
    folder.mkdir(parents=True)
    candidates = replace(shop["candidates"][:120], label=[np.arange(120) % 2])
    inputs = write(folder, candidates=candidates, histories=shop["events"], users=shop["users"])
    with tempfile.TemporaryDirectory() as work:
        config, tables = Path(work, "config.toml"), write(Path(work), **shop)
        is_of_clicks = folder.name.endswith("clicks")
        config.write_text(CONFIG + ('labels = ["label", "liked"]' if is_of_clicks else ""))
        del tables["candidates"]
        if not is_of_clicks:
            del tables["samples"]
        cli(
            "train", **tables, config=config, epochs=8 if is_of_clicks else 2, output=folder / "run"
        )
    (folder / "run" / "report.html").unlink()
    cli("export", folder / "run", output=folder / "bundle")
    cli("score", **inputs, model=folder / "bundle", device="cpu", output=folder / "scored")
    del inputs["candidates"]
    cli("predict", folder / "bundle", **inputs, top_k=3, output=folder / "lists.parquet")


if __name__ == "__main__":
    # The files name the paths that they were made from, which should not be those of a checkout.
    with tempfile.TemporaryDirectory() as root:
        store(made := Path(root, Path(sys.argv[1]).name))
        shutil.copytree(made, sys.argv[1])
