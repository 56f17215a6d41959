import subprocess
import sys
import zipfile

import pytest

from fabric_assets_tests.support.shop import ROOT, Shop


@pytest.mark.slow
def test_the_wheel_alone_runs_the_sample(tmp_path):
    subprocess.run(
        [
            sys.executable,
            "-m",
            "build",
            "--wheel",
            "--no-isolation",
            "-o",
            tmp_path,
            ROOT,
        ],
        check=True,
    )
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    shop = Shop(tmp_path)
    shop.options = {}
    code = "import fabric_assets.cli as cli; print(cli.__file__); cli.main()"
    for command in ("doctor", "run"):
        process = shop.start(
            "-c", code, command, PYTHONPATH=str(tmp_path / "site")
        )
        output, _ = process.communicate()
        assert process.returncode == 0, output
        assert str(tmp_path / "site") in output, output
    assert "WARNING" not in output
