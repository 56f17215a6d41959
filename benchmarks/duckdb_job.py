"""The single-machine limit: typed Parquet and totals. Usage: duckdb_job.py INPUT OUTPUT"""

import sys
from pathlib import Path

import duckdb

source, output = sys.argv[1], Path(sys.argv[2])
output.mkdir()
raw = str(output / "raw.data")
duckdb.read_csv(source, dtype={"amount": "decimal(18,6)"}).write_parquet(raw)
totals = "order_date as date, sum(amount)::decimal(28,6) as total_amount, count(*) as orders"
duckdb.read_parquet(raw).aggregate(totals).write_parquet(str(output / "totals.parquet"))
