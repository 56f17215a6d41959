"""Writes a diff for a terminal, for a pull request's comment, or as JSON."""

import json
import re
from collections.abc import Iterator
from dataclasses import fields

import polars as pl

from fabric_assets.checks.diff import TableDiff
from fabric_assets.cli.diff import DiffReport
from fabric_assets.cli.output import err, out, print_frame

_LONGEST_VALUE = 60
_MOST_TABLES_IN_A_COMMENT = 60  # GitHub takes 65,536 characters


def print_json(report: DiffReport) -> None:
    names = [
        field.name for field in fields(TableDiff) if field.name != "examples"
    ]
    tables = {
        name: {key: getattr(table, key) for key in names}
        for name, table in report.tables.items()
    }
    print(json.dumps(vars(report) | {"tables": tables}, indent=1))


def print_text(report: DiffReport) -> None:
    out.print(f"Changed items: {', '.join(report.changed_items) or 'none'}")
    for name, table in _differing(report).items():
        out.print(f"\n{name}: {table.status}", style="bold")
        for label, fact in _facts(table):
            out.print(f"  {label}: {fact}")
        for kind, rows in table.examples.items():
            out.print(f"  For example, {kind}:")
            print_frame(rows)
    out.print()
    for label, fact in _summary(report):
        out.print(f"{label}: {fact}")
    for note in report.notes:
        out.print(note, style="yellow")
    for failure in (*report.failures, *report.new_check_failures):
        err.print(failure, style="red")


def print_markdown(report: DiffReport, *, with_examples: bool) -> None:
    """Prints the report as a comment for a pull request.

    Without examples it has no value from a row, and so no notebook's error either.
    """
    differing = _differing(report)
    lines = [
        "## Data diff",
        "",
        f"Changed items: {_code(', '.join(report.changed_items) or 'none')}",
    ]
    if report.failures:
        lines += ["", "**The run failed.** Its log says why."]
    lines += (
        f"\n**Newly failing:** {_code(failure)}"
        for failure in report.new_check_failures
    )
    lines += (f"\n**Note:** {_code(note)}" for note in report.notes)
    for name, table in list(differing.items())[:_MOST_TABLES_IN_A_COMMENT]:
        lines += ["", f"### {_code(name)}: {table.status}", ""]
        lines += (f"- {label}: {_code(fact)}" for label, fact in _facts(table))
        if with_examples:
            for kind, rows in table.examples.items():
                lines += ["", f"For example, {kind}:", "", *_as_table(rows)]
    more = len(differing) - _MOST_TABLES_IN_A_COMMENT
    if more > 0:
        lines += ["", f"{more} more tables differ."]
    lines += (f"\n{label}: {_code(fact)}" for label, fact in _summary(report))
    print("\n".join(lines))
    for failure in report.failures:
        err.print(failure, style="red")


def _differing(report: DiffReport) -> dict[str, TableDiff]:
    return {
        name: table
        for name, table in report.tables.items()
        if table.status != "same"
    }


def _summary(report: DiffReport) -> Iterator[tuple[str, str]]:
    """Yields a label and a text for each closing line of the report."""
    same = {
        name: table
        for name, table in report.tables.items()
        if table.status == "same"
    }
    yield (
        "Tables that differ",
        f"{len(report.tables) - len(same)} of {len(report.tables)}",
    )
    if same:
        yield "The same", ", ".join(same)
    ignored = [
        f"{name}.{column}"
        for name, table in same.items()
        for column in table.ignored
    ]
    if ignored:
        yield (
            "Ignored there, since they differ in any two runs",
            ", ".join(ignored),
        )
    if report.models:
        yield (
            "Semantic models that use a changed table",
            ", ".join(report.models),
        )


def _facts(table: TableDiff) -> Iterator[tuple[str, str]]:
    """Yields a label and a text for each way in which the table differs."""
    base, head = table.rows
    if base is None or head is None:
        yield "Rows", f"{base or head or 0:,}"
        return
    counts = f"{table.rows_added:,} added, {table.rows_removed:,} removed"
    if table.key:
        counts += f", {table.rows_changed:,} changed, matched by {', '.join(table.key)}"
    yield "Rows", f"{base:,} -> {head:,} ({counts})"
    for column, (before, after) in table.sums.items():
        share = f" ({(after - before) / abs(before):+.1%})" if before else ""
        yield "Sum", f"{column} {before:,} -> {after:,}{share}"
    retyped = [
        f"{name} {old} -> {new}"
        for name, (old, new) in table.columns_retyped.items()
    ]
    columns_by_label = {
        "Columns added": table.columns_added,
        "Columns removed": table.columns_removed,
        "Types changed": retyped,
        "Ignored, since they differ in any two runs": table.ignored,
    }
    for label, columns in columns_by_label.items():
        if columns:
            yield label, ", ".join(columns)


def _code(text: object) -> str:
    """Wraps text in a Markdown code span, where nothing is a link, a mention or HTML."""
    line = " ".join(str(text).split())
    most_backticks = max(len(run) for run in re.findall("`*", line))
    fence = "`" * (most_backticks + 1)
    return f"{fence} {line} {fence}"


def _as_table(rows: pl.DataFrame) -> Iterator[str]:
    """Yields the lines of a Markdown table."""

    def line(values: object) -> str:
        assert isinstance(values, list | tuple)
        texts = (
            str(value)[:_LONGEST_VALUE].replace("|", "\N{BROKEN BAR}")
            for value in values
        )
        return f"| {' | '.join(map(_code, texts))} |"

    yield line(rows.columns)
    yield "|---" * rows.width + "|"
    yield from map(line, rows.rows())
