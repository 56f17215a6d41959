"""A bad export never erases a good day."""

from collections import defaultdict
from collections.abc import Mapping

from fabric_assets.lakehouse.tables import Table
from fabric_assets.spark_job.contract import DayResult

_OVERRIDE = "If that is right, run again with --force, or with force: true in the Launchpad."


def erasures(raw: Table, days: Mapping[str, DayResult], *, force: bool) -> dict[str, str]:
    """Why each day, if any, must not replace what is published."""
    published = {day: files for day, files in raw.published().items() if day in days}
    rows = {day: sum(file.rows for file in files) for day, files in published.items()}
    reasons = {
        day: f"Input is missing, and the day's {count:,} published rows are kept. Restore its file."
        for day, count in rows.items()
        if count and not days[day].covered
    }
    if force or not published:
        return reasons

    day_of = {raw.address(file.path): day for day, files in published.items() for file in files}
    scan = raw.scan(file.path for files in published.values() for file in files)
    sources = defaultdict(set)
    for path, name in (
        scan.select("_path", "source_file").unique().collect(engine="streaming").rows()
    ):
        sources[day_of[path]].add(name)
    for day in published.keys() - reasons.keys():
        if days[day].rows * 2 < rows[day]:
            reasons[day] = (
                f"The day would shrink from {rows[day]:,} rows to {days[day].rows:,}, under half. "
                f"{_OVERRIDE}"
            )
        elif lost := sorted(sources[day] - set(days[day].sources)):
            reasons[day] = f"The day would lose its rows from {', '.join(lost[:5])}. {_OVERRIDE}"
    return reasons
