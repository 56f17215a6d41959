"""Whether a day's volume, total or duration is far from recent days'."""

from datetime import date, timedelta
from statistics import median

import polars as pl

WINDOW_DAYS, MIN_DAYS = 28, 5
_NOTICEABLE_SECONDS = 60

Figures = dict[str, float | None]


def history(status: pl.DataFrame) -> dict[date, Figures]:
    """The last success of each day. Only a day that ran alone has a duration of its own."""
    alone = (pl.col("days_in_attempt") == 1) & pl.col("running_seconds").is_not_null()
    rows = status.filter(pl.col("status") == "succeeded").select(
        "batch_date",
        rows=pl.col("rows_processed").cast(pl.Float64),
        total=pl.col("total_amount").cast(pl.Float64),
        seconds=pl.when(alone).then("duration_seconds"),
    )
    return {row.pop("batch_date"): row for row in rows.iter_rows(named=True)}


def oddities(day: date, figures: dict[date, Figures], factor: float) -> list[str] | None:
    """None when there are too few recent days to tell."""
    recent = [figures[d] for n in range(1, WINDOW_DAYS + 1) if (d := day - timedelta(n)) in figures]
    if len(recent) < MIN_DAYS or day not in figures:
        return None

    def near(value: float, usual: float | None) -> bool:
        return usual is not None and min(usual / factor, usual * factor) <= value <= max(
            usual / factor, usual * factor
        )

    found = []
    week_ago = figures.get(day - timedelta(7), {})
    for name, value in figures[day].items():
        past = [figure for earlier in recent if (figure := earlier[name]) is not None]
        if value is None or len(past) < MIN_DAYS:
            continue
        usual = median(past)
        if name == "seconds":
            odd = value > max(usual * factor, usual + _NOTICEABLE_SECONDS)
        else:  # a quiet Sunday is usual if last Sunday was quiet too
            odd = not near(value, usual) and not near(value, week_ago.get(name))
        if odd:
            found.append(f"{name} {value:,.0f} against a usual {usual:,.0f}")
    return found
