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
    *(".2026-03-01.csv", "~$2026-03-01.csv", "2026-03-01.csv.part", "[old]/a.csv", "x/_SUCCESS"),
    *("x/_a.parquet", "2026/03/01/a.csv", "2026/04/01/a.csv", "fabric-assets/a.csv"),
]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("{date}.csv", {"2026-03-01.csv": 1, "2026-03-02.CSV": 2}),
        ("*{date}*", {"2026-03-01.csv": 1, "2026-03-02.CSV": 2, "2026-03-02 (1).csv": 2}),
        ("s[0-9]_{date:%Y%m%d}.csv", {"s1_20260301.csv": 1}),
        ("{date:%Y}/{date:%m/%d}/*.csv", {"2026/03/01/a.csv": 1}),
        ("[old]/*.csv", {"[old]/a.csv": None}),
        ("x", {"x/_a.parquet": None}),
        ("**/a.csv", dict.fromkeys(["[old]/a.csv", "2026/03/01/a.csv", "2026/04/01/a.csv"])),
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
    found = Pattern(text).find(lakehouse, near=[date(2026, 3, 1)])
    assert {match.name: match.day and match.day.day for match in found} == expected
