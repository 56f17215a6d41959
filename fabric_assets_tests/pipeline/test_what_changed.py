"""A load is compared with what was published."""

import pytest

from fabric_assets_tests.automation.test_buttons import page_of
from fabric_assets_tests.support.shop import days_ago

DAY = days_ago(2)


@pytest.mark.parametrize(
    "restores", [[1], [1, 2, 3]], ids=["a load", "a restore"]
)
def test_after_a_restore_a_load_is_compared_with_the_restored_one(
    fake_shop, cli, restores
):
    for amount in (1, 100):
        fake_shop.sell(DAY, amount)
        fake_shop.run(DAY)
    for number in restores:
        fake_shop.run(DAY, restore_attempt=number)
    fake_shop.run(DAY, only="aggregated_sales")

    fake_shop.run(DAY)

    page = page_of(fake_shop, "aggregated_sales", DAY)
    assert page["restated"].value == "The total changed from 1.00 to 100.00."
    assert page["what_changed"].value.startswith(f"file changed: {DAY}.csv")
    last_attempt = cli("history", DAY)[1].split("Attempt ")[-1]
    assert f"file changed: {DAY}.csv" in last_attempt


def test_a_load_that_was_refused_is_not_what_the_next_is_compared_with(
    fake_shop, cli
):
    fake_shop.sell(DAY, 1, 2, 3)
    fake_shop.run(DAY)
    fake_shop.sell(DAY, 1)
    fake_shop.run(DAY)
    fake_shop.run(DAY, force=True)
    last_attempt = cli("history", DAY)[1].split("Attempt ")[-1]
    assert f"file changed: {DAY}.csv" in last_attempt
