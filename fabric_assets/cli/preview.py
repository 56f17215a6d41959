"""`fabric-assets preview`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from decimal import Decimal
from pathlib import Path

from fabric_assets.cli.output import err, out, print_table
from fabric_assets.cli.project import CommandTarget
from fabric_assets.sales.config import FeedConfig
from fabric_assets.sales.job.contract import FileReport
from fabric_assets.steps.metadata import money


def show_preview(
    target: CommandTarget,
    paths: Sequence[Path],
    as_json: bool,
) -> bool:
    """Prints how the files would be read. Returns False if any would be refused."""
    settings = target.feed_config
    with err.status("Reading"):
        from fabric_assets.sales.inputs.preview import preview, refusals

        result = preview(settings, target.spark, paths)
    refused = refusals(result)
    # A refused file's totals would be a wrong number.
    totals = {}
    if not refused:
        for day, currency, total, order_count in result.totals:
            label = f"{day} {currency}" if settings.currencies else day
            totals[label] = (money(Decimal(total)), order_count)
    early = sorted(
        {day for day, *_ in result.totals if day < str(settings.start_date)},
    )
    id_columns = " and ".join(settings.order_id_column or ())
    orders = f"distinct values of {id_columns}" if id_columns else "rows"
    if as_json:
        document = {
            "totals": {
                day: {"total_amount": amount, "orders": count}
                for day, (amount, count) in totals.items()
            },
            "files": {
                name: asdict(report) for name, report in result.files.items()
            },
            "orders_counted_as": orders,
            "dates_before_first_partition": early,
            "refusals": refused,
        }
        print(json.dumps(document, indent=1))
    else:
        for name, report in result.files.items():
            _show_file(name, report, settings)
        out.print(f"Orders are counted as {orders}.")
        if early:
            out.print(
                f"{len(early)} date(s), from {early[0]}, lie before the first"
                f" partition. Set SALES_START_DATE (now {settings.start_date}) to"
                " include them.",
            )
        if totals:
            print_table(
                ("Date", "Total", "Orders"),
                ((day, *figures) for day, figures in totals.items()),
            )
    for reason in refused:
        err.print(reason, style="red")
    return not refused


def _show_file(name: str, report: FileReport, settings: FeedConfig) -> None:
    out.print(name, style="bold")
    facts = dict(report.layout)
    if report.layout:
        facts["dates"] = (
            f"{report.first_date} to {report.last_date}"
            if report.first_date
            else "none"
        )
        facts["rows"] = (
            f"{report.rows:,} accepted, {report.rejected:,} rejected"
        )
        if settings.filter:
            facts["rows"] += (
                f", {report.filtered:,} filtered out by SALES_FILTER"
            )
    for label, value in facts.items():
        out.print(f"  {label}: {value}")
    for reject in report.reject_samples:
        out.print(f"  rejected: {reject}")
