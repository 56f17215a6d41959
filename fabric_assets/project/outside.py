"""Which activities this machine can run, and which need the world outside the folder."""

from fabric_assets.project.activities import (
    Activity,
    connection_of,
    datasets_of,
    settings_of,
    type_of,
)

CONTROL_FLOW = {"foreach", "until", "ifcondition", "switch", "filter", "fail"}
CONTROL_FLOW |= {
    "setvariable",
    "appendvariable",
    "executepipeline",
    "invokepipeline",
}
ON_DATA = {"lookup", "getmetadata", "delete", "copy"}
# These change no table, so they succeed at once, and are listed as not run.
WITHOUT_EFFECT = {"wait", "pbisemanticmodelrefresh", "teams", "microsoftteams"}
WITHOUT_EFFECT |= {"email", "office365email", "office365outlook"}
SQL_STORES = ("datawarehouse", "fabricsqldatabase")

_KINDS = {
    "sqlserverstoredprocedure": "calls a stored procedure",
    "script": "runs a script",
    "refreshdataflow": "refreshes a dataflow",
    "invokecopyjob": "runs a copy job",
    "webactivity": "calls a web service",
}


def why_outside(activity: Activity) -> str | None:
    """Why an activity cannot run here, such as "calls a stored procedure". None if it can."""
    kind = type_of(activity)
    settings = settings_of(activity)
    is_in_fabric = settings.get("operationType", "") in (
        "",
        "InvokeFabricPipeline",
    )
    if kind == "invokepipeline" and not is_in_fabric:
        return "starts a pipeline outside Fabric"
    if kind in (*CONTROL_FLOW, *WITHOUT_EFFECT, "tridentnotebook"):
        return None
    if kind not in ON_DATA:
        return _KINDS.get(kind, f"is of the type {activity.get('type')}")
    if (settings.get("source") or {}).get("sqlReaderStoredProcedureName"):
        return "calls a stored procedure"
    for side, dataset in datasets_of(activity).items():
        store = connection_of(dataset)[0]
        is_query = side == "source" and store in SQL_STORES and kind != "delete"
        if store != "lakehouse" and not is_query:
            verb = "reads from" if side == "source" else "writes to"
            return f"{verb} {dataset.get('type')}"
    return None
