import json
import subprocess
import sys

import psutil
import pytest

from fabric_assets import Settings
from fabric_assets.errors import SettingsError
from fabric_assets.sales.inputs.files import sample_csv
from fabric_assets_tests.support.azurite import free_port, is_listening
from fabric_assets_tests.support.shop import Shop, days_ago, wait_for

A = days_ago(3)
B = days_ago(2)
C = days_ago(1)


def test_the_first_run_needs_no_setting_and_keeps_samples_apart(cli, shop):
    shop.options = {}
    code, out, _ = cli("run")
    rows = (
        sample_csv(shop.settings.timing().now().date().fromisoformat(C)).count(
            b"\n"
        )
        - 1
    )
    assert code == 0
    assert out.splitlines()[1].split()[:3] == [C, "succeeded", str(rows)]
    assert [path.name for path in shop.lakehouse.iterdir()] == ["sample"]


def test_run_names_failed_days_and_status_shows_what_needs_attention(cli, shop):
    shop.set(sales_start_date=A, sales_days_per_run=2, sales_retries=2)
    shop.sell(A, "1.5")
    shop.sell(B, "[bold]x")
    shop.sell(C, 3)
    code, out, err = cli("run", "--from", A)
    assert code == 1
    assert out.splitlines()[-1].split() == [
        "All",
        "2",
        "of",
        "3",
        "2",
        "0",
        "2",
        "4.50",
    ]
    assert f"{B}: 1 of 1 rows rejected" in err
    assert f"{B}.csv, line 2, column amount: '[bold]x'" in err

    shop.sell(A, 9)
    code, out, _ = cli("status")
    assert code == 0
    for words in (
        "50% succeeded",
        "worst",
        "[bold]x",
        f"Missing: {B}\n",
        f"since publishing: {A}\n",
    ):
        assert words in out


@pytest.mark.parametrize(
    ("arguments", "env", "words"),
    [
        (["run", "--from", "tomorrow"], {}, "--from"),
        (["run", "--from", C, "--to", A], {}, "is after"),
        (["run", "--to", days_ago(0)], {}, "not over yet"),
        (["run", "--to", "2001-01-01"], {}, "SALES_START_DATE"),
        (["run", "--max-rejected", "5"], {}, "--max-rejected"),
        (["run"], {"SALES_TIMEZONE": "Lisbon"}, "SALES_TIMEZONE: 'Lisbon'"),
        (["run"], {"SALES_MAX_REJECTED": "5%"}, "SALES_MAX_REJECTED"),
        (["run"], {"SALES_ENCODING": "ansi!"}, "SALES_ENCODING"),
        (["run"], {"SALES_DATE_FORMAT": "dd/mm/yyyy"}, "SALES_DATE_FORMAT"),
        (["run"], {"SALES_INPUT": "{date:%Y}.csv"}, "SALES_INPUT"),
        (["run"], {"SALES_CRON": "daily at two"}, "SALES_CRON"),
        (["run"], {"SALES_PRICE_COLUMN": "p"}, "SALES_QUANTITY_COLUMN"),
        (["run"], {"FABRIC_WORKSPACE": "w"}, "FABRIC_LAKEHOUSE"),
        (["run"], {"FABRIC_DRIVER_SIZE": "4g"}, "28g (4 cores)"),
        (
            ["run"],
            {"FABRIC_COST_TAGS": "team=a"},
            "FABRIC_COST_TAGS: must be JSON",
        ),
        (["run"], {"FABRIC_API_URL": "http://example.org"}, "https"),
        (["run"], {"ALERT_SLACK_URL": "hooks/SECRET"}, "ALERT_SLACK_URL"),
        (
            ["run"],
            {"ALERT_SLACK_URL": "https://a:SECRET℀@b/"},
            "ALERT_SLACK_URL",
        ),
        (
            ["run"],
            {"ALERT_SLACK_URL": "https://a:SECRET/b@c"},
            "ALERT_SLACK_URL",
        ),
        (
            ["run"],
            {"ALERT_SLACK_URL": "https://a:[SECRET]@b/"},
            "ALERT_SLACK_URL",
        ),
        (["run"], {"SALES_FILTERS": "paid"}, "Did you mean SALES_FILTER"),
        (["dev"], {"SALES_TIMEZON": "UTC"}, "Did you mean SALES_TIMEZONE"),
        (["run"], {"SALES_ALLOW": "anything"}, "repeated_rows"),
        (["run"], {"SALES_CURRENCIES": "euros"}, "EUR,GBP"),
        (["run"], {"LOCAL_LAKEHOUSE": "/dev/null/x"}, "as a lakehouse"),
        (
            ["run"],
            {"JAVA_HOME": "", "PATH": "/nowhere", "LOCAL_ENGINE": "spark"},
            "apt install openjdk-17",
        ),
        (["preview", "nothing.csv"], {}, "nothing.csv is not a file"),
    ],
)
def test_a_mistake_gets_a_short_message_and_exit_1(
    cli, shop, arguments, env, words
):
    shop.sell(C, 1)
    code, _, err = cli(*arguments, **env)
    assert code == 1, err
    assert words in err, err
    assert "Traceback" not in err
    assert "SECRET" not in err


def test_a_misspelt_setting_stops_a_feed_that_is_set_up_in_code(monkeypatch):
    monkeypatch.setenv("SALES_FILTERS", "paid")
    with pytest.raises(SettingsError, match="Did you mean SALES_FILTER"):
        Settings(sales_prefix="eu")


def test_settings_come_from_dotenv_too(cli, shop):
    (shop.folder / ".env").write_text("\ufeffSALES_TIMEZONE=Nowhere\nOTHER=1\n")
    assert cli("status")[2].startswith("SALES_TIMEZONE")


def test_preview_explains_a_file_and_publishes_nothing(cli, shop):
    path = shop.folder / "vendas.csv"
    path.write_text(
        "Vendas\norder_date;state;amount\n13/08/2009;paid;1,5\n14/08/2009;void;2\n"
        "14/08/2009;paid;3\n"
    )
    code, out, _ = cli("preview", path, SALES_FILTER="state = 'paid'")
    assert code == 0
    for words in (
        "semicolon",
        "day first",
        "2009-08-13 to 2009-08-14",
        "1 filtered out",
        "as rows",
    ):
        assert words in out
    assert "before the first partition" in out
    assert not shop.lakehouse.exists()


@pytest.mark.slow
def test_preview_as_json_uses_a_daily_files_date_and_gives_no_totals_on_a_refusal(
    cli, shop
):
    content = "order_date,amount\n01/08/2026,10.1\n01/08/2026,20.2\n"
    code, out, _ = cli(
        "preview", "--json", shop.write("2026-08-01.csv", content)
    )
    assert code == 0
    assert json.loads(out)["totals"] == {
        "2026-08-01": {"total_amount": "30.30", "orders": 2}
    }
    code, out, err = cli("preview", "--json", shop.write("other.csv", content))
    assert code == 1
    assert json.loads(out)["totals"] == {}
    assert "SALES_DATE_FORMAT" in err


@pytest.mark.slow
def test_a_trial_prints_its_counts(cli, shop):
    shop.sell(C, *[1] * 100)
    code, out, _ = cli("run", "--sample", "1")
    assert code == 0
    assert "rows: 100\n" in out
    assert (shop.lakehouse / "Tables").exists() is False


def test_doctor_says_how_to_mend_each_fault(cli, shop):
    code, out, _ = cli("doctor", DAGSTER_HOME=str(shop.folder))
    assert code == 1
    for words in (
        "ok    Java: not needed",
        "No file matches",
        "Nothing limits",
    ):
        assert words in out
    shop.sell(C, 1)
    assert cli("doctor")[0] == 0
    assert (
        "Did you mean SALES_TIMEZONE" in cli("doctor", SALES_TIMEZON="UTC")[2]
    )


def test_importing_the_definitions_loads_nothing_heavy_and_writes_nothing(
    tmp_path,
):
    heavy = {
        "pyspark",
        "pandera",
        "polars",
        "deltalake",
        "azure.identity",
        "httpx",
    }
    code = f"import sys, fabric_assets.definitions; print({heavy} & sys.modules.keys())"
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True)
        == "set()\n"
    )
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_dev_stops_on_sigterm_when_a_shell_started_it_in_the_background(
    tmp_path,
):
    port = free_port()
    command = f'trap "" INT; exec "$0" -m fabric_assets dev --port {port}'
    dev = psutil.Popen(
        ["sh", "-c", command, sys.executable], env=Shop(tmp_path).env
    )
    started = [dev]
    try:
        wait_for(lambda: is_listening(port))
        started += dev.children(recursive=True)
        dev.terminate()
        assert dev.wait(90) == 0
        assert not is_listening(port)
    finally:
        for process in psutil.wait_procs(started, 5)[1]:
            process.kill()
