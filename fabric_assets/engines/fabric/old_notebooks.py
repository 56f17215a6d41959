"""Deletes the deployed copies that nothing runs any more.

Only Fabric's own list of jobs can tell, because other code locations and releases may
share the workspace. A run that still wants a deleted copy deploys it again.
"""

from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from fabric_assets.engines.fabric.deployment import is_deployed
from fabric_assets.engines.fabric.models import FabricItem
from fabric_assets.engines.fabric.transport import NotFound
from fabric_assets.engines.fabric.workspace import (
    NOTEBOOKS,
    Runnable,
    WorkspaceClient,
)
from fabric_assets.lakehouse.files import STATE, Lakehouse

_UNUSED_FOR = timedelta(days=8)  # so that a weekly job keeps its copy
_CROWDED_ITEMS = 700  # a workspace holds 1,000
_UNUSED_FOR_WHEN_CROWDED = timedelta(hours=1)
# Fabric does not say when an item was made, so a file dates our first sight of one
# without jobs.
_FIRST_SEEN = f"{STATE}/unused-notebooks"


def remove_old_notebooks(
    workspace: WorkspaceClient,
    lakehouse: Lakehouse,
    uncollected: Collection[str | None],
) -> list[str]:
    """Deletes the unused copies, and returns their names.

    `uncollected` has the ids of items whose jobs may yet be taken over.
    """
    now = datetime.now(UTC)
    listed = workspace.transport.pages(f"{workspace.path}/items")
    items = [FabricItem.model_validate(item) for item in listed]
    kept_for = (
        _UNUSED_FOR_WHEN_CROWDED if len(items) > _CROWDED_ITEMS else _UNUSED_FOR
    )
    first_seen = {
        file.name: file.modified for file in lakehouse.walk(_FIRST_SEEN)
    }
    removed = []
    without_jobs = set()
    for item in items:
        if (
            item.type != "Notebook"
            or not is_deployed(item)
            or item.id in uncollected
        ):
            continue
        last_run = _last_run(workspace, item, now)
        unused_since = last_run or first_seen.get(item.id, now)
        if now - unused_since > kept_for:
            with suppress(NotFound):
                workspace.transport.request(
                    "DELETE",
                    f"{workspace.path}/notebooks/{item.id}",
                )
                removed.append(item.display_name)
        elif last_run is None:
            without_jobs.add(item.id)
    for item_id in without_jobs - first_seen.keys():
        lakehouse.create(f"{_FIRST_SEEN}/{item_id}", now.isoformat().encode())
    lakehouse.delete(
        [
            f"{_FIRST_SEEN}/{item_id}"
            for item_id in first_seen.keys() - without_jobs
        ],
    )
    return removed


def _last_run(
    workspace: WorkspaceClient,
    item: FabricItem,
    now: datetime,
) -> datetime | None:
    """Returns when a copy last ran, or None if it has no jobs.

    A job that has not ended, or that has no date, counts as running now.
    """
    times = []
    with suppress(NotFound):  # another code location has just deleted it
        for job in Runnable(workspace, NOTEBOOKS, item.id).jobs():
            if job.has_ended:
                times.append(job.end_time_utc or job.start_time_utc or now)
            else:
                times.append(now)
    return max(times, default=None)
