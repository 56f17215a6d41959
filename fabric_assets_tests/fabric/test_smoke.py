"""`doctor --smoke`, and doctor's warning of Direct Lake's limits."""

from pathlib import Path

import polars as pl
import pytest

from fabric_assets.cli import doctor
from fabric_assets.cli.smoke_report import write_report
from fabric_assets.lakehouse.tables import DataFile
from fabric_assets_tests.support import shop
from fabric_assets_tests.support.standin.api import Fault
from fabric_assets_tests.support.standin.client import SECRET
from fabric_assets_tests.support.standin.jobs import Job

pytestmark = pytest.mark.fabric
JOBS = ("two days", "space", "empty", "cancel", "deployed", "workspace")


@pytest.fixture
def smoke(fabric_shop, fabric, monkeypatch, capsys):
    """Runs it, with any of JOBS misbehaving, and returns the names of the lines that failed."""
    monkeypatch.setattr(
        "fabric_assets.api.spark_resource", lambda _: fabric_shop.spark
    )

    def run(**faulty):
        jobs = {name: Job(held=name == "cancel") for name in JOBS}
        fabric.next_jobs = list(
            (
                jobs | {n.replace("_", " "): j for n, j in faulty.items()}
            ).values()
        )
        passed = doctor.smoke_test(fabric_shop.spark)
        run.report = "".join(capsys.readouterr())
        failed = [
            line[6:].partition(":")[0]
            for line in run.report.splitlines()
            if "FAIL  " in line
        ]
        assert passed == (not failed)
        assert SECRET not in run.report
        return failed

    return run


@pytest.mark.slow
def test_it_passes_and_leaves_nothing_of_its_own(smoke, fabric, fabric_shop):
    fabric_shop.sell("2025-01-01", 1)
    # The real feed's settings do not apply.
    fabric_shop.set(sales_filter="amount > 1000000")
    fabric.onelake.race_status = 412
    assert smoke() == [], smoke.report
    assert smoke.report.count("ok    ") == 28
    assert len(fabric.jobs) == len(JOBS) + 8
    shared = Path("fabric-assets-smoke.txt").read_text()
    assert shared.count("ok    ") == 28
    assert "Retail Data" not in shared
    assert fabric.workspace_id not in shared
    assert [
        path.name for path in fabric.folder.rglob("*") if path.is_file()
    ] == ["2025-01-01.csv"]
    left = [
        *map(str, fabric.folder.rglob("smoke_*")),
        *(i["displayName"] for i in fabric.items),
    ]
    assert [name for name in left if "smoke_" in name] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("jobs", "lines"),
    [
        (
            lambda: {
                "two_days": Job(ends_as="Completed"),
                "empty": Job(ends_as="Failed"),
                "deployed": Job(ignores_parameters=True),
                "workspace": Job(nameless=True),
            },
            [
                "Two days of two files",
                "An empty day",
                "Awkward parameters, deployed notebook",
                "Session names",
            ],
        ),
        (
            lambda: {
                "space": Job(ends_as="Failed"),
                "workspace": Job(loses_exit_value=True),
            },
            ["A name with a space", "Awkward parameters, workspace notebook"],
        ),
    ],
)
def test_a_faulty_job_fails_its_own_line(smoke, jobs, lines):
    assert smoke(**jobs()) == lines, smoke.report


@pytest.mark.slow
def test_a_fault_of_the_tenant_fails_its_own_line(smoke, fabric, monkeypatch):
    monkeypatch.setattr("fabric_assets.cli.smoke.TrialFeed.prefix", "smoke_1")
    monkeypatch.setattr("fabric_assets.cli.smoke._COMMITS_TO_A_CHECKPOINT", 2)
    fabric.onelake.ignores_conditions = fabric.careless_quoting = True
    fabric.unreadable_tables = {"smoke_1_raw_sales"}
    fabric.faults["activities"] = [Fault(404)]
    assert smoke(cancel=Job(held=True, cancel_polls=10**6)) == [
        "A checkpoint",
        "Two racing commits",
        "A cancel",
        "Awkward parameters, workspace notebook",
        "A pipeline's activities",
        "SQL endpoint, raw_sales",
    ], smoke.report


def test_the_report_has_no_name_address_id_or_token():
    private = (
        "Acme Prod ann@acme.org https://x.example/a?sig=1 'Payroll' "
        + "eyJhbGci" * 5
    )
    line = f"FAIL  Probe: {private} 0c3cc229-e969-5110-86dd-e0902a8c4ed0 wasn't found"
    written = write_report([line], ["Acme Prod"]).read_text().splitlines()[-1]
    assert (
        written
        == "FAIL  Probe: <private> <address> <address> '<name>' <token> <id> wasn't found"
    )


def test_without_a_workspace_it_says_what_to_set(cli):
    code, _, error = cli("doctor", "--smoke")
    assert code == 1
    assert "Set FABRIC_WORKSPACE" in error


@pytest.mark.parametrize(("files", "warns"), [(799, False), (800, True)])
def test_doctor_warns_near_the_limits_of_direct_lake(
    fake_shop, capsys, files, warns
):
    raw = fake_shop.feed.raw
    days = pl.date_range(pl.date(2020, 1, 1), pl.date(2024, 1, 1), eager=True)
    added = [
        DataFile(f"{day}.parquet", 10, 1, str(day), str(day))
        for day in days[:files]
    ]
    raw.commit(raw.ensure(), added, [], {})
    shop.doctor(fake_shop)
    assert (
        "warn  Direct Lake: raw_sales has 800 files" in capsys.readouterr().out
    ) == warns
