"""The sales job with what Fabric gives it: a mount, and an older openpyxl."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from uv import find_uv_bin

from fabric_assets.sales.job.job import main

ROOT = Path(__file__).parents[2]


def test_the_mount_keeps_files_and_is_removed_even_after_a_failure(
    monkeypatch, tmp_path
):
    mounted = {}
    unmounted = []
    files = SimpleNamespace(
        mount=lambda source, name, options: mounted.update({name: options}),
        getMountPath=lambda name: tmp_path,
        unmount=unmounted.append,
    )
    monkeypatch.setitem(sys.modules, "notebookutils", SimpleNamespace(fs=files))
    (tmp_path / "work").mkdir()
    # It has no request.
    with pytest.raises(RuntimeError, match="FileNotFoundError"):
        main(None, "token", "abfss://workspace@onelake.invalid/lakehouse/work")
    [(name, options)] = mounted.items()
    assert options["fileCacheTimeout"] >= 120
    assert unmounted == [name]


@pytest.mark.slow
def test_workbooks_are_read_with_the_openpyxl_of_runtime_1_3(tmp_path):
    install = [
        find_uv_bin(),
        "pip",
        "install",
        "--python",
        sys.executable,
        "--target",
        tmp_path,
    ]
    subprocess.run([*install, "openpyxl==3.0.10"], check=True)
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)]),
    }

    def python(*arguments):
        line = [sys.executable, *arguments]
        return subprocess.run(
            line, env=environment, cwd=ROOT, capture_output=True, text=True
        )

    assert (
        python("-c", "import openpyxl; print(openpyxl.__version__)").stdout
        == "3.0.10\n"
    )
    of_workbooks = "workbook or sheets or formula or merged or beside or accounting or dollars"
    tests = "fabric_assets_tests/reading/test_formats.py"
    done = python("-m", "pytest", "-q", tests, "-k", of_workbooks)
    assert done.returncode == 0, done.stdout
