"""The columns of job_status: Delta type and meaning."""

STATUS_TABLE = "job_status"

JOB_STATUS = {
    "batch_date": ("date", "The partition; null for a table without days."),
    "run_id": ("string", "The Dagster run."),
    "attempt": (
        "long",
        "1 for the first attempt at these tables' day, 2 for the next, and so on.",
    ),
    "status": (
        "string",
        "running, succeeded, kept (see note), failed, cancelled or waited.",
    ),
    "start_time": ("timestamp", "UTC."),
    "end_time": ("timestamp", "UTC; null while running."),
    "rows_processed": ("long", "Rows accepted."),
    "rows_rejected": ("long", "Rows rejected."),
    "error": ("string", "Why the day failed."),
    "rows_filtered": ("long", "Rows left out by a filter."),
    "undated_rejects": (
        "long",
        "Rejects of a many-day input that belong to no one day.",
    ),
    "rejects_folder": (
        "string",
        "Where in the lakehouse the attempt's rejects are kept.",
    ),
    "total_amount": (
        "decimal(28,6)",
        "The sum that was published; null with several currencies.",
    ),
    "duration_seconds": (
        "double",
        "Of the whole attempt. For sums, use core_seconds.",
    ),
    "days_in_attempt": ("long", "How many days shared the attempt."),
    "queued_seconds": ("double", "Waiting for Fabric's Spark."),
    "running_seconds": ("double", "On Spark."),
    "tables": ("string", "The tables that the attempt was to publish."),
    "forced": (
        "boolean",
        "Whether the run was allowed to shrink a published day.",
    ),
    "max_rejected": ("double", "The fraction of rejects that the run allowed."),
    "cost_tags": ("string", "A JSON object."),
    "job_id": ("string", "The Fabric job."),
    "job_url": ("string", "The notebook's snapshot in Fabric."),
    "attempt_id": ("string", "Names the attempt's JSON records."),
    "core_seconds": (
        "double",
        "The day's share, by rows, of Spark's cores times its seconds.",
    ),
    "action": (
        "string",
        "load (from the input), rebuild (from published rows), restore or check.",
    ),
    "failure_kind": ("string", "data, configuration or transient."),
    "note": ("string", "Why the day was kept as it was, and any warnings."),
    "totals": (
        "string",
        "With several currencies: a JSON object with the sum of each.",
    ),
    "notebook": (
        "string",
        "In a workspace: the notebook. Null for a table's check.",
    ),
}
