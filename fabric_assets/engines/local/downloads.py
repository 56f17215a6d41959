"""Fetches what a notebook's runtime needs into the user's cache, once.

Each thing is built in a folder of its own, which is renamed when it is whole. So an
interrupted download leaves nothing that a later run could mistake for a finished one.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from platformdirs import user_cache_path

from fabric_assets.engines.local import jvm
from fabric_assets.errors import SettingsError
from fabric_assets.ids import fingerprint
from fabric_assets.notebook_source.folder import Runtime

Tell = Callable[[str], None]

_DELTA_JARS = {
    "1.3": ["io.delta:delta-spark_2.12:3.2.1", "io.delta:delta-storage:3.2.1"],
    "2.0": [
        "io.delta:delta-spark_4.1_2.13:4.2.0",
        "io.delta:delta-storage:4.2.0",
        "io.delta:delta-kernel-api:4.2.0",
        "io.delta:delta-kernel-defaults:4.2.0",
        "io.delta:delta-kernel-unitycatalog:4.2.0",
        "io.unitycatalog:unitycatalog-client:0.4.1",
    ],
}
_PYTHON_OF_1_3 = "3.11"
_PACKAGES_OF_1_3 = [
    "pyspark==3.5.5",
    "delta-spark==3.2.1",
    "numpy==1.26.4",
    "pandas==2.1.4",
    "pyarrow==14.0.2",
    "openpyxl==3.0.10",
    "xlrd==2.0.1",
    "requests",
    "setuptools",
]
# Of the process that runs cells.
_OUR_OWN_NEEDS = ("deltalake", "json5", "packaging", "sqlglot")
# A library must work with these as they are, unless it is they that the notebook asks
# for.
_KEPT_AS_THEY_ARE = ("numpy", "pandas", "pyarrow")
_NEVER_INSTALLED = ("pyspark", "py4j", "delta-spark")
_LINES_SHOWN = 8  # of a failed tool's output


@dataclass(frozen=True)
class Python:
    executable: str
    packages: tuple[str, ...]  # the folders that it imports from

    @property
    def pyspark_home(self) -> Path:
        homes = (Path(folder, "pyspark") for folder in self.packages)
        return next(home for home in homes if home.is_dir())


def own_python() -> Python:
    return Python(sys.executable, tuple(filter(None, sys.path)))


def python_of(runtime: Runtime, tell: Tell) -> Python:
    """Returns a runtime's Python: the project's own for 2.0, and a separate one for 1.3."""
    if runtime == "2.0":
        return own_python()
    packages = list(_PACKAGES_OF_1_3)
    for name in _OUR_OWN_NEEDS:
        packages.append(f"{name}=={metadata.version(name)}")
    home = cache() / f"runtime-1.3-{fingerprint(packages, sys.base_prefix)[:8]}"
    if not home.exists():
        tell(
            "Installing Runtime 1.3, which has Spark 3.5. That is 500 MB, and is done"
            " once.",
        )
        with building(home) as draft:
            _uv(
                "Runtime 1.3",
                tell,
                "venv",
                "--relocatable",
                "--python",
                _python_3_11(),
                draft,
            )
            _uv(
                "Runtime 1.3",
                tell,
                "pip",
                "install",
                "--python",
                draft,
                *packages,
            )
    folders = [str(home / f"lib/python{_PYTHON_OF_1_3}/site-packages")]
    # Fabric has hundreds more packages. Those that the user has installed stand in for
    # them.
    if sysconfig.get_python_version() == _PYTHON_OF_1_3:
        folders += own_python().packages
    return Python(str(home / "bin/python"), tuple(folders))


def _python_3_11() -> str:
    """Returns this Python's path if it is 3.11, and else the version for uv to find."""
    if sysconfig.get_python_version() == _PYTHON_OF_1_3:
        return sys.executable
    return _PYTHON_OF_1_3


def delta_jars(runtime: Runtime, python: Python, tell: Tell) -> list[Path]:
    """Returns Delta Lake's jars, and fetches them if they are missing.

    They come from the folder that DELTA_JARS names, or else through Spark's own Ivy.
    """
    coordinates = [text.split(":") for text in _DELTA_JARS[runtime]]
    given = os.environ.get("DELTA_JARS")
    _, _, delta_version = coordinates[0]
    if given:
        folder = Path(given).absolute()
    else:
        folder = cache() / f"delta-{delta_version}"
    jars = [
        folder / f"{name}-{version}.jar" for _, name, version in coordinates
    ]
    missing = [jar.name for jar in jars if not jar.is_file()]
    if missing and given:
        raise SettingsError(
            f"DELTA_JARS names {folder}, which lacks {', '.join(missing)}.",
        )
    if missing:
        shutil.rmtree(folder, ignore_errors=True)
        tell(
            f"Fetching Delta Lake {delta_version}. That is about 10 MB, and is done"
            " once.",
        )
        with building(folder) as draft:
            _resolve(coordinates, python, draft, missing)
    return jars


def _resolve(
    coordinates: list[list[str]],
    python: Python,
    target: Path,
    names: list[str],
) -> None:
    jvm.check_java()
    ivy = next(python.pyspark_home.glob("jars/ivy-*.jar"))
    dependencies = "".join(
        f'<dependency org="{group}" name="{name}" rev="{version}"'
        ' conf="default->master"/>'
        for group, name, version in coordinates
    )
    with tempfile.TemporaryDirectory() as scratch:
        module = Path(scratch, "ivy.xml")
        module.write_text(
            '<ivy-module version="2.0"><info organisation="local" module="delta"/>'
            f"<dependencies>{dependencies}</dependencies></ivy-module>",
        )
        command = [
            jvm.java(),
            "-jar",
            ivy,
            "-error",
            "-ivy",
            module,
            "-cache",
            scratch,
        ]
        command += ["-retrieve", f"{target}/[artifact]-[revision].[ext]"]
        done = subprocess.run(
            list(map(str, command)),
            capture_output=True,
            text=True,
            check=False,
        )
    if done.returncode:
        raise SettingsError(
            "Delta Lake could not be fetched from Maven Central. Connect to the"
            " network and run this again; Java takes a proxy from JAVA_TOOL_OPTIONS."
            " Or put these files in a folder, and set DELTA_JARS to it:"
            f" {', '.join(names)}.",
        )


def library_folder(
    libraries: Sequence[str],
    python: Python,
    tell: Tell,
) -> Path | None:
    """A folder with those of the libraries that this Python lacks.

    None if it lacks none.
    """
    wanted = [
        library
        for library in libraries
        if not is_installed(library, python.packages)
    ]
    if not wanted:
        return None
    files = [Path(library) for library in wanted if library.startswith("/")]
    for file in files:
        if not file.is_file():
            raise SettingsError(
                f"The notebook installs {file}, which does not exist.",
            )
    contents = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    identity = [
        Path(library).name if library.startswith("/") else library
        for library in wanted
    ]
    version = fingerprint(identity, contents, python.executable)
    folder = cache() / f"libraries-{version}"
    if not folder.exists():
        tell(
            f"Installing {', '.join(identity)} for the notebook, apart from your own"
            " Python.",
        )
        with building(folder) as draft:
            _install(wanted, python, draft, tell)
    return folder


def _install(
    libraries: list[str],
    python: Python,
    target: Path,
    tell: Tell,
) -> None:
    arguments = []
    for library in libraries:
        if library.endswith(".py"):
            shutil.copy(library, target)
        elif library.endswith(".txt"):
            arguments += ["-r", library]
        else:
            arguments.append(library)
    if not arguments:
        return
    texts = [
        Path(file).read_text("utf-8-sig")
        for file in libraries
        if file.endswith(".txt")
    ]
    asked = " ".join([*libraries, *texts]).lower()
    pins = []
    for name in _KEPT_AS_THEY_ARE:
        if name in asked:
            continue
        version = _version_of(name, python.packages)
        if version:
            pins.append(f"{name}=={version}\n")
    with tempfile.TemporaryDirectory() as scratch:
        constraints = Path(scratch, "constraints")
        excludes = Path(scratch, "excludes")
        constraints.write_text("".join(pins))
        excludes.write_text("\n".join(_NEVER_INSTALLED))
        options = ["--python", python.executable, "--target", str(target)]
        options += [
            "--constraints",
            str(constraints),
            "--excludes",
            str(excludes),
        ]
        _uv(
            "The notebook's libraries",
            tell,
            "pip",
            "install",
            *options,
            *arguments,
        )


def is_installed(library: str, packages: Sequence[str]) -> bool:
    try:
        requirement = Requirement(library)
    except InvalidRequirement:  # a file
        return False
    version = _version_of(requirement.name, packages)
    is_file = library.endswith((".whl", ".txt"))
    if not version or is_file or requirement.url or requirement.extras:
        return False
    return requirement.specifier.contains(version, prereleases=True)


def _version_of(name: str, packages: Sequence[str]) -> str | None:
    installed = metadata.distributions(
        name=canonicalize_name(name),
        path=list(packages),
    )
    return next((distribution.version for distribution in installed), None)


def _uv(what: str, tell: Tell, *arguments: object) -> None:
    from uv import find_uv_bin

    command = [find_uv_bin(), "--no-progress", *map(str, arguments)]
    lines = []
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        cwd=cache(),
    ) as process:
        for line in process.stderr or ():
            lines.append(line.strip())
            if lines[-1].startswith(("Downloading", "Building")):
                tell(lines[-1])
    if process.returncode:
        said = " ".join(lines[-_LINES_SHOWN:])
        raise SettingsError(
            f"{what} could not be installed. If there is no network, connect and run"
            f" this again. uv said: {said}",
        )


def cache() -> Path:
    return user_cache_path("fabric-assets", ensure_exists=True)


@contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Gives an empty folder, which becomes `folder` unless the block raises."""
    with tempfile.TemporaryDirectory(
        prefix=".unfinished-",
        dir=folder.parent,
    ) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        yield draft
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # else another process was quicker
                raise
