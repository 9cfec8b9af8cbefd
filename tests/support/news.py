"""A generated news site, whose articles live for hours."""

import numpy as np
import pyarrow as pa

START = np.datetime64("2024-03-04", "ms")
HOUR = np.timedelta64(3_600_000, "ms")
TOPICS = 4


def news_tables(users=300, hours=72, pages_an_hour=60, seed=0):
    """Pages of five articles from the last eight hours. A click depends on the article's appeal,
    its age, the reader's keenness and their favorite topic. `chance` is its true probability.
    """
    rng = np.random.default_rng(seed)
    born = np.arange(-8, hours, 0.5)
    # Every four hours bring the same mix of hits and flops, so the click rate does not drift.
    appeal = rng.permuted(np.tile(np.linspace(-1.5, 1.5, 8), (len(born) // 8, 1)), axis=1).ravel()
    topic = rng.integers(TOPICS, size=len(born))
    keenness, favorite = 0.5 * rng.normal(size=users), rng.integers(TOPICS, size=users)

    page = np.arange(hours * pages_an_hour).repeat(5)
    hour = np.sort(rng.uniform(0, hours, page[-1] + 1))[page]
    user = rng.integers(users, size=page[-1] + 1)[page]
    item = rng.integers(born.searchsorted(hour - 8), born.searchsorted(hour))
    logit = appeal[item] - 0.15 * (hour - born[item]) + keenness[user] - 1.5
    chance = 1 / (1 + np.exp(-logit - (topic[item] == favorite[user])))
    label = rng.random(len(page)) < chance
    impressions = {
        "user_id": user,
        "item_id": item,
        "timestamp": START + (hour * 3_600_000).astype("timedelta64[ms]"),
        "page": page,
        "label": label.astype(int),
        "shared": label & (rng.random(len(page)) < np.where(topic[item] == 0, 0.6, 0.1)),
        "chance": chance,
    }
    return pa.table(impressions), pa.table(
        {"item_id": np.arange(len(born)), "topic": topic.astype(str)}
    )
