"""The stand-in's SQL endpoint, which reads each Delta table's log and finds its files."""

from datetime import UTC, datetime
from urllib.parse import unquote

import polars as pl
from deltalake import DeltaTable


def sync(tables, has_schemas, unreadable):
    """A status for each table. `unreadable` names, with or without a schema, those that fail."""
    now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%f}0Z"
    statuses = []
    for log in sorted(
        tables.glob("*/*/_delta_log" if has_schemas else "*/_delta_log")
    ):
        name = ".".join(log.parent.relative_to(tables).parts)
        times = dict.fromkeys(
            ("startDateTime", "endDateTime", "lastSuccessfulSyncDateTime"), now
        )
        status = {"tableName": name, "status": "Success", **times}
        fault = (
            "As a test asked."
            if {name, log.parent.name} & unreadable
            else _fault(log.parent)
        )
        if fault:
            error = {"errorCode": "DeltaTableUserException", "message": fault}
            status |= {"status": "Failure", "error": error}
        statuses.append(status)
    return statuses


def _fault(folder):
    try:
        files = pl.DataFrame(DeltaTable(folder).get_add_actions(flatten=True))[
            "path"
        ]
    except Exception as error:
        return f"The Delta log cannot be read: {error}"
    missing = [path for path in files if not (folder / unquote(path)).is_file()]
    return f"The file {missing[0]} is missing." if missing else None
