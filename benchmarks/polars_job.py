"""One machine's limit: Parquet and totals, with no audit. Usage: polars_job.py INPUT OUTPUT"""

import sys
from pathlib import Path

import polars as pl

(out := Path(sys.argv[2])).mkdir()
types = {"order_date": pl.Date, "amount": pl.Decimal(18, 6)}
pl.scan_csv(sys.argv[1], schema_overrides=types).sink_parquet(out / "raw")
totals = pl.scan_parquet(out / "raw").group_by(date="order_date")
totals.agg(total_amount=pl.sum("amount"), orders=pl.len()).sink_parquet(
    out / "totals.parquet"
)
