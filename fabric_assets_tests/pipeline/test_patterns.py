import os
import sys
from datetime import date

import pytest

from fabric_assets.lakehouse.files import Lakehouse
from fabric_assets.lakehouse.patterns import Pattern

FILES = [
    *(
        "2026-03-01.csv",
        "2026-03-02.CSV",
        "2026-03-02 (1).csv",
        "2026-13-01.csv",
        "s1_20260301.csv",
    ),
    *(
        ".2026-03-01.csv",
        "~$2026-03-01.csv",
        "2026-03-01.csv.part",
        "[old]/a.csv",
        "x/_SUCCESS",
    ),
    *(
        "x/_a.parquet",
        "2026/03/01/a.csv",
        "2026/04/01/a.csv",
        "fabric-assets/a.csv",
    ),
]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("{date}.csv", {"2026-03-01.csv": 1, "2026-03-02.CSV": 2}),
        (
            "*{date}*",
            {"2026-03-01.csv": 1, "2026-03-02.CSV": 2, "2026-03-02 (1).csv": 2},
        ),
        ("s[0-9]_{date:%Y%m%d}.csv", {"s1_20260301.csv": 1}),
        ("{date:%Y}/{date:%m/%d}/*.csv", {"2026/03/01/a.csv": 1}),
        ("[old]/*.csv", {"[old]/a.csv": None}),
        ("x", {"x/_a.parquet": None}),
        (
            "**/a.csv",
            dict.fromkeys(
                ["[old]/a.csv", "2026/03/01/a.csv", "2026/04/01/a.csv"]
            ),
        ),
        ("nowhere/*.csv", {}),
        ("2026-03-01.csv/*.csv", {}),
    ],
)
@pytest.mark.parametrize("absolute", [False, True])
def test_pattern_finds(tmp_path, pattern, expected, absolute):
    lakehouse = Lakehouse.in_folder(tmp_path)
    for name in FILES:
        lakehouse.create(f"Files/{name}", b"x")
    text = f"{tmp_path}/Files/{pattern}" if absolute else f"Files/{pattern}"
    found = Pattern(text).find(
        lakehouse, near=[date(2026, 3, 1), date(2026, 3, 2)]
    )
    assert {
        match.name: match.day and match.day.day for match in found
    } == expected


def find(folder, pattern, *names):
    for name in names:
        path = folder / "Files" / os.fsdecode(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("x")
    return list(Pattern(f"Files/{pattern}").find(Lakehouse.in_folder(folder)))


@pytest.mark.parametrize(
    ("pattern", "name", "day"),
    [
        ("*{date:%Y%m%d}*.csv", "40012345_20260301.csv", "2026-03-01"),
        ("*{date:%Y%m%d}*.csv", "shop120260301.csv", "2026-03-01"),
        ("*{date:%Y%m%d}*.csv", "40010101_20260301.csv", "2026-03-01"),
        ("*{date:%Y%m%d}*.csv", "40010101_shop120260301.csv", "2026-03-01"),
        ("*{date:%Y%m%d}*.csv", "920250101_20260301.csv", "2026-03-01"),
        ("*{date:%Y%m%d}*.csv", "20260120101112.csv", "2026-01-20"),
        ("*{date:%Y%m%d}*.csv", "20260301_20260301.csv", "2026-03-01"),
        ("*{date:%Y%m%d}*/*.csv", "40012345_20260301/a.csv", "2026-03-01"),
        (
            "{date:%Y%m}/*{date:%Y%m%d}*",
            "202603/20250101_20260301.csv",
            "2026-03-01",
        ),
        ("*{date:%-d.%-m.%Y}.csv", "shop 11.3.2026.csv", "2026-03-11"),
        ("*{date:%B-%d-%Y}.csv", "salesMarch-01-2026.csv", "2026-03-01"),
        ("*_{date}.csv", "2026-02-01_2026-03-01.csv", "2026-03-01"),
    ],
)
def test_every_reading_of_a_name_is_tried(tmp_path, pattern, name, day):
    assert [(str(m.day), m.fault) for m in find(tmp_path, pattern, name)] == [
        (day, None)
    ]


@pytest.mark.parametrize(
    ("pattern", "name", "other"),
    [
        ("*{date:%Y%m%d}*.csv", "20260111_20261101.csv", "20260505.csv"),
        ("{date:%Y%-m%-d}.csv", "2026111.csv", "202655.csv"),
        (
            "**/{date}/**/*.csv",
            "2026-01-11/2026-11-01/a.csv",
            "2026-05-05/a.csv",
        ),
    ],
)
def test_a_name_that_fits_two_days_fails_both_and_no_other(
    tmp_path, pattern, name, other
):
    faults = {
        str(match.day): match.fault
        for match in find(tmp_path, pattern, name, other)
    }
    assert faults.pop("2026-05-05") is None
    assert set(faults) == {"2026-01-11", "2026-11-01"}
    assert all(
        name in fault and "2026-01-11 and 2026-11-01" in fault
        for fault in faults.values()
    )


@pytest.mark.skipif(
    sys.platform != "linux", reason="other systems refuse these names"
)
class TestNamesThatTheStoreRefuses:
    def test_unrelated_ones_change_nothing(self, tmp_path):
        before = [
            match.file
            for match in find(tmp_path, "**/*.csv", "a.csv", "x/b.csv")
        ]
        after = find(
            tmp_path,
            "**/*.csv",
            b"caf\xe9.txt",
            "Icon\r",
            b"d\xe9/a.txt",
            "x/Icon\r",
        )
        assert [match.file for match in after] == before
        walked = Lakehouse.in_folder(tmp_path).walk("Files")
        assert sorted(walked, key=lambda file: file.path) == before

    def test_litter_is_passed_over(self, tmp_path):
        litter = (
            "Icon\r",
            "Thumbs.db",
            "desktop.ini",
            "a.csv:Zone.Identifier",
            "__MACOSX/a.csv",
        )
        assert [
            match.name for match in find(tmp_path, "**", "a.csv", *litter)
        ] == ["a.csv"]

    def test_a_matching_one_has_a_fault_that_is_safe_to_print(self, tmp_path):
        names = (
            b"caf\xe9_2026-03-01.csv",
            "\x1b[2J2026-03-02.csv",
            b"\xe9/2026-03-03.csv",
        )
        found = {
            m.day.day: m
            for m in find(tmp_path, "**/*{date}.csv", *names, "2026-03-04.csv")
        }
        assert found.pop(4).fault is None
        assert found[1].fault.startswith(
            r"caf\xe9_2026-03-01.csv cannot be read"
        )
        assert [
            (m.fault + m.name + m.uri).isprintable() for m in found.values()
        ] == [True] * 3
