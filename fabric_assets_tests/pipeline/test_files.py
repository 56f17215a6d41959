import os
from dataclasses import replace

import pytest

from fabric_assets.errors import AccessError, TransientError
from fabric_assets.lakehouse.files import Lakehouse


@pytest.mark.parametrize("kind", [AccessError, TransientError])
def test_delete_carries_on_and_counts_its_failures(tmp_path, kind):
    lakehouse = Lakehouse.in_folder(tmp_path)
    paths = [f"Files/{name}" for name in ("held1", "a", "held2", "b")]
    for path in paths:
        lakehouse.create(path, b"x")

    def remove(path):
        if "held" in path:
            raise kind(f"{path} is held")
        lakehouse.store.delete(path)

    with pytest.raises(kind, match=r"2 of 5 files.*held1"):
        replace(lakehouse, remove=remove).delete([*paths, "Files/gone"])
    assert {file.name for file in lakehouse.walk("Files")} == {"held1", "held2"}


@pytest.mark.parametrize("size", [0, 11 << 20])
def test_upload_copies_a_file_of_any_number_of_parts(tmp_path, size):
    lakehouse = Lakehouse.in_folder(tmp_path / "lakehouse")
    content = os.urandom(size)
    (tmp_path / "local").write_bytes(content)
    lakehouse.upload("Files/x/large", tmp_path / "local")
    assert lakehouse.read("Files/x/large") == content
