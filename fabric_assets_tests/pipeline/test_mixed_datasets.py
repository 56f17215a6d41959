"""Two feeds and two notebook assets in one lakehouse, against a model of each table."""

import os
import random

import pytest

from fabric_assets_tests.support.notebooks import (
    BY_DAY,
    execute_again,
    job_of,
    launch,
    query_asset,
)
from fabric_assets_tests.support.shop import Shop

DAYS = ["2026-03-01", "2026-03-02", "2026-03-03"]
STEPS = 30


class Feed:
    """A feed, and what each of its days must hold."""

    def __init__(self, shop, prefix, chance):
        self.shop = shop
        self.prefix = prefix
        self.chance = chance
        self.files = {}
        self.totals = {}
        self.attempts = {day: [] for day in DAYS}
        self.keeps_refunds = True
        shop.set(
            sales_prefix=prefix or None,
            sales_allow="shrinking",
            sales_input=f"Files/in/{prefix}_{{date}}.csv",
        )
        self.named = shop.settings.feed().named
        self.own = (
            self.named("raw_sales"),
            self.named("aggregated_sales"),
            self.named("rejects"),
        )

    def deliver(self, day):
        amounts = [self.chance.randint(1, 99), -self.chance.randint(1, 9)]
        self.files[day] = (
            [*amounts, "n/a"] if self.chance.random() < 0.2 else amounts
        )
        rows = "".join(f"{day},{amount}\n" for amount in self.files[day])
        self.shop.write(
            f"{self.prefix}_{day}.csv", f"order_date,amount\n{rows}"
        )

    def change_settings(self):
        self.keeps_refunds = not self.keeps_refunds
        self.shop.set(sales_filter=None if self.keeps_refunds else "amount > 0")

    def expect_load(self, day):
        total = None
        if "n/a" not in (amounts := self.files.get(day, ["n/a"])):
            total = self.totals[day] = sum(
                a for a in amounts if a > 0 or self.keeps_refunds
            )
        self.attempts[day].append(total)
        return total is not None

    def is_red(self, day):
        return bool(self.attempts[day]) and self.attempts[day][-1] is None


class World:
    def __init__(self, shop, other, cli, chance):
        self.shop = shop
        self.cli = cli
        self.chance = chance
        self.feeds = [Feed(shop, "", chance), Feed(other, "eu", chance)]
        self.sums = {}
        self.total = None
        self.failed_run = None
        for feed in self.feeds:
            for day in DAYS:
                feed.deliver(day)
        deps = {"deps": ["raw_sales"]}
        self.daily = query_asset(
            shop, "sums", BY_DAY.format(table="raw_sales"), **deps
        )
        self.whole = query_asset(
            shop,
            "total",
            "sum(amount) total from raw_sales",
            daily=False,
            **deps,
        )

    # Each step returns the names of the tables and folders that it may change.

    def deliver(self, feed, day):
        feed.deliver(day)
        return ()

    def change_settings(self, feed, day):
        feed.change_settings()
        return ()

    def backfill(self, feed, day):
        expected = [feed.expect_load(day) for day in DAYS]
        assert feed.shop.run(DAYS[0], DAYS[-1]).success == all(expected)
        return feed.own

    def command(self, feed, day):
        code, _, err = self.cli(
            "run",
            "--to",
            day,
            **feed.shop.env
            | {"SALES_FILTER": feed.shop.options.get("sales_filter") or ""},
        )
        assert (code == 0) == feed.expect_load(day), err
        return feed.own

    def restore(self, feed, day):
        good = [
            n
            for n, total in enumerate(feed.attempts[day], 1)
            if total is not None
        ]
        if good:
            number = self.chance.choice(good)
            assert feed.shop.run(day, restore_attempt=number).success
            feed.totals[day] = feed.attempts[day][number - 1]
            feed.attempts[day].append(feed.totals[day])
        return feed.own

    def upkeep(self, feed, day):
        job = feed.shop.definitions.resolve_job_def(feed.named("sales_upkeep"))
        assert job.execute_in_process(instance=self.shop.instance).success
        return feed.own

    def _expect_sums(self, result):
        source = self.feeds[0]
        good = [
            day
            for day in DAYS
            if day in source.totals and not source.is_red(day)
        ]
        self.sums |= {day: source.totals[day] for day in good}
        assert result.success == (good == DAYS)
        self.failed_run = None if result.success else result
        return ("sums",)

    def daily_notebook(self, feed, day):
        return self._expect_sums(
            launch(self.shop, self.daily, DAYS[0], DAYS[-1])
        )

    def execute_again(self, feed, day):
        if not self.failed_run:
            return ()
        return self._expect_sums(
            execute_again(
                self.shop, job_of(self.shop, self.daily), self.failed_run
            )
        )

    def whole_notebook(self, feed, day):
        source = self.feeds[0]
        can_run = not any(map(source.is_red, DAYS))
        assert launch(self.shop, self.whole).success == can_run
        self.total = sum(source.totals.values()) if can_run else self.total
        return ("total",)

    def stored_files(self):
        names = [*self.feeds[0].own, *self.feeds[1].own, "sums", "total"]
        folders = (
            self.shop.lakehouse / "Tables",
            self.shop.lakehouse / "Files/fabric-assets",
        )
        return {
            name: {
                (path, path.stat().st_mtime_ns)
                for root in folders
                for path in (root / name).rglob("*")
                if path.is_file()
            }
            for name in names
        }

    def rows(self, table, *columns):
        if not (self.shop.lakehouse / "Tables" / table / "_delta_log").exists():
            return []
        return self.shop.table(table).select(columns).rows()

    def check(self):
        for feed in self.feeds:
            found = self.rows(
                feed.named("aggregated_sales"), "batch_date", "total_amount"
            )
            assert {str(day): total for day, total in found} == feed.totals
        assert {
            str(day): total
            for day, total in self.rows("sums", "batch_date", "total")
        } == self.sums
        assert self.rows("total", "total") == (
            [] if self.total is None else [(self.total,)]
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [int(os.environ.get("TEST_SEED", "0")) + n for n in range(2)]
)
def test_every_day_equals_the_model_and_no_dataset_touches_anothers_files(
    shop, cli, seed
):
    chance = random.Random(seed)
    other = Shop(shop.folder)
    other.instance = shop.instance
    world = World(shop, other, cli, chance)
    world.backfill(world.feeds[0], None)
    steps = [
        *(
            world.deliver,
            world.change_settings,
            world.backfill,
            world.command,
            world.restore,
        ),
        *(
            world.upkeep,
            world.daily_notebook,
            world.execute_again,
            world.whole_notebook,
        ),
    ]
    for step in [
        *chance.sample(steps, len(steps)),
        *chance.choices(steps, k=STEPS - len(steps)),
    ]:
        before = world.stored_files()
        own = step(chance.choice(world.feeds), chance.choice(DAYS))
        changed = {
            name
            for name, files in world.stored_files().items()
            if files != before[name]
        }
        assert changed <= set(own), step.__name__
        world.check()
