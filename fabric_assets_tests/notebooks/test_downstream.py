import dagster as dg
import pytest

from fabric_assets.steps.upstream import when_upstream_is_published

pytestmark = pytest.mark.filterwarnings("ignore:.*is currently in beta")

DAYS = [f"2025-03-{day:02}" for day in range(1, 31)]
DAILY = {
    "partitions_def": dg.DailyPartitionsDefinition("2025-01-01"),
    "backfill_policy": dg.BackfillPolicy.multi_run(366),
}


class Toys:
    """Two assets that publish their good days, and then raise if any day was bad."""

    def __init__(self, instance, daily=True):
        self.instance = instance
        self.cursor = None
        self.bad = {}
        self.meanwhile = self.before_upstream = lambda: None

        def publish(context, name):
            days = (
                context.partition_keys
                if context.has_partition_key_range
                else [None]
            )
            for day in days:
                if day not in self.bad.get(name, ()):
                    context.log_event(
                        dg.AssetMaterialization(name, partition=day)
                    )
            if set(days) & set(self.bad.get(name, ())):
                raise dg.Failure("a bad day")

        @dg.multi_asset(specs=[dg.AssetSpec("sales", skippable=True)], **DAILY)
        def sales(context):
            self.before_upstream()
            if self.bad.get("sales"):
                publish(context, "sales")
            yield dg.MaterializeResult(asset_key="sales")

        @dg.asset(
            deps=["sales", "an_external_table"],
            automation_condition=when_upstream_is_published(daily=daily),
            **(DAILY if daily else {}),
        )
        def scores(context) -> None:
            self.meanwhile()
            if self.bad.get("scores"):
                publish(context, "scores")

        self.assets = [sales, scores]

    def run(self, names, days, **bad):
        self.bad = bad
        tags = {
            "dagster/asset_partition_range_start": days[0],
            "dagster/asset_partition_range_end": days[-1],
        }
        job = dg.Definitions(
            self.assets
        ).resolve_implicit_global_asset_job_def()
        return job.execute_in_process(
            asset_selection=list(map(dg.AssetKey, names)),
            instance=self.instance,
            tags=tags,
            raise_on_error=False,
        ).success

    def tick(self):
        result = dg.evaluate_automation_conditions(
            self.assets, self.instance, cursor=self.cursor
        )
        self.cursor = result.cursor
        return sorted(result.get_requested_partitions(dg.AssetKey("scores")))


@pytest.fixture
def toys():
    with dg.DagsterInstance.ephemeral() as instance:
        yield Toys(instance)


@pytest.mark.parametrize("ticks_during_runs", [False, True])
def test_a_failed_backfills_good_days_are_requested_and_the_bad_one_once_mended(
    toys, ticks_during_runs
):
    if ticks_during_runs:
        toys.before_upstream = toys.tick
    assert toys.tick() == []
    assert not toys.run(["sales", "scores"], DAYS, sales=[DAYS[9]])
    assert toys.tick() == DAYS[:9] + DAYS[10:]
    assert toys.tick() == []
    assert toys.run(["sales"], DAYS[9:10])
    assert toys.tick() == DAYS[9:10]


def test_history_and_days_that_the_same_run_did_are_not_requested_until_republished(
    toys,
):
    assert toys.run(["sales"], DAYS[:3])
    assert toys.tick() == toys.tick() == []
    toys.meanwhile = lambda: during.extend(toys.tick())
    during = []
    assert toys.run(["sales", "scores"], DAYS[3:6])
    assert during == toys.tick() == []
    toys.before_upstream = toys.meanwhile
    assert toys.run(["sales", "scores"], DAYS[3:6])
    assert during == toys.tick() == []
    toys.meanwhile = toys.before_upstream = lambda: None
    assert toys.run(["sales", "scores"], DAYS[6:9])
    assert toys.run(["sales"], DAYS[7:8])
    assert toys.tick() == DAYS[7:8]


def test_a_day_that_fails_downstream_waits_for_the_next_publication(toys):
    toys.tick()
    toys.run(["sales"], DAYS[:2])
    assert toys.tick() == DAYS[:2]
    assert not toys.run(["scores"], DAYS[:2], scores=DAYS[:1])
    assert toys.tick() == toys.tick() == []
    toys.run(["sales"], DAYS[:1])
    assert toys.tick() == DAYS[:1]
    toys.run(["sales"], DAYS[:1])
    assert toys.tick() == DAYS[:1]


def test_a_day_that_is_republished_while_it_is_being_read_is_requested_again(
    toys,
):
    toys.run(["sales"], DAYS[:2])
    toys.tick()
    during = []
    toys.meanwhile = lambda: (
        toys.tick(),
        toys.run(["sales"], DAYS[:1]),
        during.extend(toys.tick()),
    )
    assert toys.run(["scores"], DAYS[:2])
    assert during == []
    assert toys.tick() == DAYS[:1]
    assert toys.tick() == []


def test_a_table_without_days_does_not_wait_for_all_history(toys):
    toys = Toys(toys.instance, daily=False)
    assert toys.tick() == []
    toys.run(["sales"], DAYS[:1])
    assert toys.tick() == [None]
    assert toys.tick() == []
