"""Refreshes a lakehouse's SQL endpoint, and reads its verdict on each table."""

from collections.abc import Sequence

from fabric_assets.engines.fabric.models import TableStatus, describe_error
from fabric_assets.engines.fabric.workspace import (
    EXTRAS_SECONDS,
    WorkspaceClient,
)
from fabric_assets.engines.runner import TableSync
from fabric_assets.errors import TransientError
from fabric_assets.lakehouse.files import Lakehouse

_REFRESH_SECONDS = 300


def refresh(
    workspace: WorkspaceClient,
    lakehouse_id: str,
    lakehouse: Lakehouse,
    tables: Sequence[str],
) -> dict[str, TableSync]:
    """A verdict for each of `tables`, named `table` or `schema.table`.

    Raises if there is none.
    """
    properties = workspace.lakehouse_properties(lakehouse_id, EXTRAS_SECONDS)
    endpoint = properties.get("sqlEndpointProperties") or {}
    if not endpoint.get("id"):
        if endpoint.get("provisioningStatus") == "Failed":
            raise TransientError(
                "Fabric could not provision it. Retry that in the lakehouse.",
            )
        raise TransientError("Fabric is still provisioning it.")
    reply = workspace.transport.request(
        "POST",
        f"{workspace.path}/sqlEndpoints/{endpoint['id']}/refreshMetadata",
        repeatable=False,
        patience=EXTRAS_SECONDS,
    )
    result = workspace.finish(reply, patience=_REFRESH_SECONDS)
    listed = list(map(TableStatus.model_validate, result["value"]))
    return {
        table: _verdict(
            table,
            listed,
            lakehouse,
            properties.get("defaultSchema"),
        )
        for table in tables
    }


def _verdict(
    table: str,
    listed: list[TableStatus],
    lakehouse: Lakehouse,
    default_schema: str | None,
) -> TableSync:
    # SQL shows a lakehouse that has no schemas in dbo.
    usual_schema = default_schema or "dbo"
    schema, _, name = table.rpartition(".")
    schema = schema or usual_schema
    matches = [
        status for status in listed if status.table_name == f"{schema}.{name}"
    ]
    if not matches:
        matches = [status for status in listed if status.table_name == name]
        if len(matches) > 1 or (matches and schema != usual_schema):
            return TableSync(
                None,
                f"Fabric lists {name} without saying of which schema.",
            )
    if not matches:
        return TableSync(
            None,
            f"The SQL endpoint does not list {table} yet.",
            is_pending=True,
        )
    status = matches[0]
    error = describe_error(status.error)
    if status.status == "Failure" or error:
        return TableSync(False, error or "Fabric gave no reason.")
    if status.status == "Success":
        return TableSync(True, "The SQL endpoint has read the table.")
    synced = status.last_successful_sync_date_time
    if status.status == "NotRun" and synced:
        # Fabric skips a table that its background sync has read, which counts if
        # nothing is newer.
        folder = (
            f"Tables/{schema}/{name}" if default_schema else f"Tables/{name}"
        )
        _, log = lakehouse.children(f"{folder}/_delta_log")
        commits = [file.modified for file in log if file.name.endswith(".json")]
        if commits and synced >= max(commits):
            return TableSync(
                True,
                "The SQL endpoint had already read the table's last commit.",
            )
    return TableSync(
        None,
        f"Fabric did not sync the table's last commit: {status.status}.",
    )
