"""Delta tables in the shapes that a real lakehouse holds, written log entry by log entry."""

import json
import struct
from base64 import b85encode
from datetime import date
from string import ascii_lowercase, ascii_uppercase, digits
from urllib.parse import quote

import polars as pl

ODD_KEYS = ["001", "a b", "x[1]", "5%", "%20", "a/b=c", "é*", None]
SALES = [
    (date(2026, 3, 1), 1, None),
    (date(2026, 3, 2), 2, "new"),
    (date(2026, 3, 2), 3, "new"),
]


def field(name, kind, **metadata):
    return {"name": name, "type": kind, "nullable": True, "metadata": metadata}


def create(
    folder,
    fields,
    partition_by=(),
    protocol=(1, 2),
    configuration=None,
    features=(),
):
    metadata = {
        "id": folder.name,
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": fields}),
        "partitionColumns": list(partition_by),
        "configuration": configuration or {},
    }
    versions = {
        "minReaderVersion": protocol[0],
        "minWriterVersion": protocol[1],
    }
    if features:
        versions |= {"readerFeatures": features, "writerFeatures": features}
    commit(folder, {"protocol": versions}, {"metaData": metadata})


def commit(folder, *actions):
    (log := folder / "_delta_log").mkdir(parents=True, exist_ok=True)
    version = len(list(log.glob("*.json")))
    (log / f"{version:020}.json").write_text(
        "\n".join(map(json.dumps, actions))
    )


def add(folder, path, columns, **partition):
    (folder / path).parent.mkdir(parents=True, exist_ok=True)
    with (folder / path).open("wb") as file:
        pl.DataFrame(columns).write_parquet(file)
    facts = {
        "size": (folder / path).stat().st_size,
        "modificationTime": 0,
        "dataChange": True,
    }
    return {
        "add": {
            "path": quote(path, safe="/="),
            "partitionValues": partition,
            **facts,
        }
    }


def deletion_vector(row):
    """Delta's magic number, then a Roaring bitmap of one value, inline as Z85 text."""
    bitmap = struct.pack(
        "<IQIIIHHIH", 1681511377, 1, 0, 12346, 1, 0, 0, 16, row
    )
    base85 = (
        digits + ascii_uppercase + ascii_lowercase + "!#$%&()*+-;<=>?@^_`{|}~"
    )
    z85 = digits + ascii_lowercase + ascii_uppercase + ".-:+=^!/*?&<>()[]{}@%$#"
    text = (
        b85encode(bitmap, pad=True)
        .decode()
        .translate(str.maketrans(base85, z85))
    )
    facts = {"sizeInBytes": len(bitmap), "cardinality": 1}
    return {"storageType": "i", "pathOrInlineDv": text, **facts}


def write_all(tables):
    """`sold` holds SALES, `odd` ODD_KEYS, `renamed` 7 and 8, `erased` 0 and 2, `nothing` no row."""
    sold = tables / "sold"
    create(
        sold,
        [field("day", "date"), field("n", "long"), field("note", "string")],
        ["day"],
    )
    replaced = "first/day=2026-03-02/a.parquet"
    commit(
        sold,
        add(
            sold,
            "first/day=2026-03-01/a.parquet",
            {"n": [1], "hidden": [0]},
            day="2026-03-01",
        ),
        add(sold, replaced, {"n": [100]}, day="2026-03-02"),
    )
    commit(
        sold,
        {"remove": {"path": replaced, "dataChange": True}},
        add(
            sold,
            "day=2026-03-02/b.parquet",
            {"n": [2], "note": ["new"]},
            day="2026-03-02",
        ),
        add(
            sold,
            "x [1] 5%/_c%20.parquet",
            {"n": [3], "note": ["new"]},
            day="2026-03-02",
        ),
    )
    add(sold, "unpublished/day=2026-03-01/a.parquet", {"n": [1000]})

    odd = tables / "odd"
    create(odd, [field("key", "string"), field("n", "long")], ["key"])
    commit(
        odd,
        *(
            add(odd, f"{n}.parquet", {"n": [n]}, key=k)
            for n, k in enumerate(ODD_KEYS)
        ),
    )

    renamed = tables / "renamed"
    mapping = {
        "delta.columnMapping.id": 1,
        "delta.columnMapping.physicalName": "col-1",
    }
    settings = {
        "delta.columnMapping.mode": "name",
        "delta.columnMapping.maxColumnId": "1",
    }
    create(
        renamed, [field("unit price", "long", **mapping)], (), (2, 5), settings
    )
    commit(renamed, add(renamed, "a.parquet", {"col-1": [7, 8]}))

    erased = tables / "erased"
    create(
        erased,
        [field("n", "long")],
        protocol=(3, 7),
        features=["deletionVectors"],
    )
    file = add(erased, "a.parquet", {"n": [0, 1, 2]})
    file["add"] |= {
        "deletionVector": deletion_vector(row=1),
        "stats": '{"numRecords": 3}',
    }
    commit(erased, file)

    create(
        tables / "nothing", [field("day", "date"), field("n", "long")], ["day"]
    )
