from pathlib import Path

import polars as pl


def test_a_corrected_order_replaces_the_first(onelake):
    for amount in (20, 25):
        onelake.put_table(
            "bronze.orders", pl.DataFrame({"id": [1, 1], "amount": amount})
        )
        onelake.run(Path(__file__).parent / "Orders.Notebook")
    assert onelake.read_table("gold.silver.orders").collect().rows() == [
        (1, 25)
    ]
