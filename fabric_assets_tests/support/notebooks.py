"""Notebook assets whose result is one query."""

import dagster as dg

from fabric_assets import daily_partitions, notebook_asset, spark_resource
from fabric_assets.steps.dataset import range_tags

HEAD = f"# Fabric notebook source\n\n# PARAMETERS CELL {'*' * 20}\n\n"
DAYS = "explode(sequence(date'{first_day}', date'{last_day}')) as batch_date"
BY_DAY = (
    "batch_date, sum(amount) total from {table} "
    "where batch_date between '{{first_day}}' and '{{last_day}}' group by 1"
)


def query_asset(shop, name, select, *, daily=True, **options):
    path = shop.folder / f"{name}_{abs(hash(select))}.py"
    path.write_text(
        f"{HEAD}first_day = last_day = code = 0\n\n# CELL {'*' * 20}\n\n"
        f'result = spark.sql(f"select {select}")\n'
    )
    partitions = daily_partitions(shop.settings) if daily else None
    return notebook_asset(
        name, path, partitions_def=partitions, settings=shop.settings, **options
    )


def job_of(shop, asset):
    """The asset alone, in definitions that hold the feed too."""
    own = dg.Definitions(
        [asset],
        jobs=[
            dg.define_asset_job(
                "alone", [asset], executor_def=dg.in_process_executor
            )
        ],
        resources={"spark": spark_resource(shop.settings)},
    )
    return dg.Definitions.merge(shop.definitions, own).resolve_job_def("alone")


def launch(shop, asset, *days, tags=(), **config):
    return job_of(shop, asset).execute_in_process(
        {"ops": {asset.op.name: {"config": config}}},
        shop.instance,
        raise_on_error=False,
        tags={**(range_tags(list(days)) if days else {}), **dict(tags)},
    )


def execute_again(shop, job, earlier):
    """As "Re-execute all" does."""
    from dagster._core.definitions.job_base import InMemoryJob
    from dagster._core.execution.api import execute_run

    run = earlier.dagster_run
    again = shop.instance.create_run_for_job(
        job,
        run_config=run.run_config,
        tags={
            name: value
            for name, value in run.tags.items()
            if "partition" in name
        },
        parent_run_id=run.run_id,
        root_run_id=run.root_run_id or run.run_id,
        asset_selection=run.asset_selection,
    )
    return execute_run(InMemoryJob(job), again, shop.instance)
