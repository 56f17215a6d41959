"""format_1/ is a lakehouse as format 1 stores it. Every later release must open it whole."""

import shutil
from decimal import Decimal
from pathlib import Path

GOOD, BAD = "2026-03-01", "2026-03-02"


def test_format_1_opens_whole_and_takes_new_days(shop):
    shutil.copytree(Path(__file__).parent / "format_1", shop.lakehouse)
    shop.sell(BAD, 5)
    assert shop.run(BAD).success
    assert shop.run(GOOD, only="aggregated_sales").success
    assert shop.totals() == shop.totals("raw_sales") == {GOOD: (Decimal("30.30"), 2), BAD: (5, 1)}
    assert set(shop.table("raw_sales")["shop"]) == {"Faro", "Porto", None}
    assert [row["status"] for row in shop.statuses(BAD)] == ["failed", "succeeded"]
