"""Removes what is no longer needed. Never input, published data, records or a live attempt."""

from datetime import UTC, datetime, timedelta

import dagster as dg

from fabric_assets.compute.runner import SparkResource
from fabric_assets.sales.feed import Feed


def tidy_up(feed: Feed, spark: SparkResource, instance: dg.DagsterInstance) -> int:
    """Returns the number of files removed."""
    retention = timedelta(feed.settings.sales_retention_days)
    live = spark.unfinished_tokens()
    for attempt in feed.attempts.unfinished():
        if attempt.owner and attempt.owner.is_alive(instance):
            live |= {attempt.id, attempt.job_token or attempt.id}

    def in_use(path: str) -> bool:
        return any(token in path for token in live)

    old = [
        file.path
        for folder in ("work", "rejects")
        for file in feed.lakehouse.walk(feed.folder(folder))
        if datetime.now(UTC) - file.modified > retention and not in_use(file.path)
    ]
    feed.lakehouse.delete(old)
    tables = (feed.raw, feed.aggregated, feed.status)
    return len(old) + sum(table.tidy(retention, in_use) for table in tables)
