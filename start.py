"""Sets up .venv if need be, then runs a command in it. Needs only Python 3.11+ and pip.

python3 start.py run [...]    any fabric-assets command: run, dev, preview, status, doctor
python3 start.py test [...]   the quick tests; add -m "" for all
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = str(BIN / "python")
QUICK = ["-m", "not slow", "-n", "2", "--dist", "worksteal"]


def install(extras: str) -> None:
    """Installs again only when the requirements have changed."""
    wanted = (ROOT / "pyproject.toml").read_bytes() + (
        ROOT / "constraints.txt"
    ).read_bytes()
    stamp = (
        VENV / f"installed{extras}-{hashlib.sha256(wanted).hexdigest()[:12]}"
    )
    if stamp.exists():
        return
    print(
        "Installing into .venv. The first time takes a few minutes.",
        file=sys.stderr,
    )
    venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    pip = [
        PYTHON,
        "-m",
        "pip",
        "install",
        "--quiet",
        "-c",
        "constraints.txt",
        "-e",
        f".{extras}",
    ]
    if subprocess.run(pip, cwd=ROOT, stdout=sys.stderr, check=False).returncode:
        sys.exit("The installation failed; see pip's message above.")
    stamp.touch()


def main() -> None:
    if sys.version_info[:2] < (3, 11):  # noqa: UP036
        sys.exit("fabric-assets needs Python 3.11 or later.")
    os.environ["PATH"] = f"{BIN}{os.pathsep}{os.environ.get('PATH', '')}"
    if sys.argv[1:2] == ["test"]:
        install("[dev]")
        os.chdir(ROOT)
        os.execv(PYTHON, [PYTHON, "-m", "pytest", *QUICK, *sys.argv[2:]])
    install("")
    os.execv(PYTHON, [PYTHON, "-m", "fabric_assets", *sys.argv[1:]])


main()
