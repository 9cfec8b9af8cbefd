"""How often items that training never saw are recommended, with and without their content.

    python benchmarks/new_items.py DATA ITEMS --work FOLDER [--config FILE.toml]

A tenth of the items, with all their events, are kept out of training and added at export. The
users who are judged are those whose item in DATA/held_out.parquet is one of them.
"""

from pathlib import Path

import click
import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

import dien_batch


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("items", type=click.Path(exists=True, path_type=Path))
@click.option("--work", required=True, type=click.Path(file_okay=False, path_type=Path))
@click.option("--config", type=click.Path(exists=True, path_type=Path))
def main(data: Path, items: Path, work: Path, config: Path | None) -> None:
    catalog = pq.read_table(items).sort_by("item_id")
    new = catalog.filter(np.random.default_rng(0).random(len(catalog)) < 0.1)["item_id"]
    is_new = pc.field("item_id").isin(new)
    events = pq.read_table(data / "events.parquet", filters=~is_new)
    truth = pq.read_table(data / "held_out.parquet", filters=is_new)
    work.mkdir(parents=True, exist_ok=True)
    pq.write_table(events, work / "events.parquet")
    pq.write_table(catalog.filter(~is_new), work / "items.parquet")
    if not (work / "run" / "run.json").exists():
        dien_batch.train(
            work / "events.parquet",
            work / "run",
            items=work / "items.parquet",
            config=config,
        )
    dien_batch.export(work / "run", work / "bundle", items=items, overwrite=True)

    scorer = dien_batch.Scorer(work / "bundle")
    histories = events.filter(pc.field("user_id").isin(truth["user_id"]))
    ways = {
        "the whole catalog": (False, None),
        "the whole catalog, --without-popularity": (True, None),
        "the new items alone": (False, {"item_id": new}),
    }
    click.echo(f"{len(truth):,} users, {len(new):,} new items. Hit rate at 10, in lists of")
    for name, (lift, available) in ways.items():
        options = dien_batch.Options(top_k=10, exclude_seen=True, without_popularity=lift)
        lists = scorer.score(None, histories, options=options, available=available).scored
        hits = truth.join(lists, ["user_id", "item_id"], join_type="left semi")
        click.echo(f"  {name:<42}{len(hits) / len(truth):.4f}")


if __name__ == "__main__":
    main()
