"""Which deployed notebooks are removed, and which stay."""

import os
from datetime import UTC, datetime, timedelta

import pytest

from fabric_assets.engines.fabric.workspace import Runnable
from fabric_assets.notebook_source.copies import DESCRIPTION
from fabric_assets_tests.fabric.test_jobs import ECHO, run
from fabric_assets_tests.fabric.test_notebook_safety import state_files
from fabric_assets_tests.support.standin.jobs import Job

__all__ = ["run"]
pytestmark = pytest.mark.fabric


def add(fabric, name, days_ago, status="Completed", description=DESCRIPTION):
    item_id = fabric.add("Notebook", name, ECHO, description)
    if days_ago is not None:
        started = datetime.now(UTC) - timedelta(days_ago)
        fabric.jobs.append(Job(item_id=item_id, status=status, started=started))
    return item_id


def test_only_our_copies_that_are_long_unused_go(fabric):
    add(fabric, "sales_000000000000", 0)
    add(fabric, "sales_00000000000a", 9)
    add(fabric, "sales_00000000000b", 7)  # another code location still runs it
    add(fabric, "sales_00000000000c", 31, "InProgress")
    add(fabric, "sales_00000000000d", 31, description="Mine")
    add(fabric, "sales_copy", 31)
    add(fabric, "alone_00000000000a", 9)  # its notebook has left the job
    removed = fabric.resource().remove_old_notebooks()
    assert removed == ["sales_00000000000a", "alone_00000000000a"]
    assert len(fabric.items) == 6
    assert not {item["displayName"] for item in fabric.items} & set(removed)


def test_copies_go_sooner_in_a_workspace_that_nears_its_limit(
    fabric, monkeypatch
):
    add(fabric, "sales_000000000000", 0)
    add(fabric, "sales_00000000000a", 0.1)
    assert fabric.resource().remove_old_notebooks() == []
    monkeypatch.setattr(
        "fabric_assets.engines.fabric.old_notebooks._CROWDED_ITEMS", 2
    )
    assert fabric.resource().remove_old_notebooks() == ["sales_00000000000a"]


def test_a_version_without_jobs_may_be_about_to_run_so_it_gets_its_days_from_first_sight(
    fabric,
):
    add(fabric, "sales_000000000000", 0)
    add(fabric, "sales_00000000000a", None)
    assert [fabric.resource().remove_old_notebooks() for _ in range(2)] == [
        [],
        [],
    ]
    [first_seen] = state_files(fabric)
    os.utime(first_seen, (1, 1))
    assert fabric.resource().remove_old_notebooks() == ["sales_00000000000a"]
    assert state_files(fabric) == []


def test_a_version_that_is_removed_just_before_its_submit_is_deployed_again(
    run, fabric, monkeypatch
):
    submit = Runnable.submit

    def remove_first(runnable, body):
        monkeypatch.setattr(Runnable, "submit", submit)
        runnable.workspace.transport.request("DELETE", runnable.path)
        return submit(runnable, body)

    monkeypatch.setattr(Runnable, "submit", remove_first)
    assert run().success is True
    assert len(fabric.times("create")) == 2
    assert len(fabric.jobs) == 1
