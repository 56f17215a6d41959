from pathlib import Path

import pytest

from fabric_assets.env import Settings, check_environment
from fabric_assets.errors import SettingsError

KNOWN = [name.upper() for name in Settings.model_fields]


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("SALES_FILTERS", "SALES_FILTER"),
        ("SALE_FILTER", "SALES_FILTER"),
        ("sales_fitler", "SALES_FILTER"),
        ("SALES_TIME_ZONE", "SALES_TIMEZONE"),
        ("SALES_TZ", "SALES_TIMEZONE"),
        ("SALES_DATE_COL", "SALES_DATE_COLUMN"),
        ("SALES_DATE_COLUMNS", "SALES_DATE_COLUMN"),
        ("SALES_FILES_MIN", "SALES_MIN_FILES"),
        ("SALES_MAX_REJECTS", "SALES_MAX_REJECTED"),
        ("FABRIC_WORKSPCE", "FABRIC_WORKSPACE"),
    ],
)
def test_a_near_miss_is_refused_wherever_it_is_set(monkeypatch, name, meant):
    Path(".env").write_text(f"{name}=secret\n")
    monkeypatch.setenv(name, "secret")
    with pytest.raises(SettingsError) as raised:
        check_environment(KNOWN)
    assert str(raised.value).count(f"Did you mean {meant}?") == 2
    assert "secret" not in str(raised.value)


def test_settings_and_unrelated_variables_pass():
    others = "SALESFORCE_TOKEN SALES_CORPUS_DIR FABRIC_API_SPEC_DIR SALES_DB_PASSWORD SALES_OUTPUT "
    others += "FABRIC_WORKSPACE_ID FABRIC_LAKEHOUSE_NAME EU_SALES_INPUT SALES_INPUT_US TZ "
    others += "FABRIC_TOOL sales_filter"
    lines = [f"{name}=x" for name in (*KNOWN, *others.split())]
    lines += ["# a comment", "", "PASSED_ON", "export KEY='two\nlines'"]
    Path(".env").write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert check_environment(KNOWN) is None


@pytest.mark.parametrize(
    "line",
    [
        "SALES_FILTER='secret' = status",
        "SALES_FILTER: secret",
        "SALES_FILTER:secret",
        'SALES_FILTER="secret',
        "TOKEN='secret\nSALES_FILTER=x'",
        "set SALES_FILTER=secret",
    ],
)
def test_a_line_that_cannot_be_parsed_is_named_by_number_only(line):
    Path(".env").write_text(f"A=1\n\n\n{line}\nB=2\n")
    with pytest.raises(
        SettingsError, match="line 4 cannot be parsed"
    ) as raised:
        check_environment(KNOWN)
    assert "secret" not in str(raised.value)
