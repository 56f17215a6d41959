"""What a notebook needs in order to run: a Fabric runtime, libraries and Spark's settings."""

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fabric_assets.errors import SettingsError
from fabric_assets.notebook_source.folder import Folder, Item, Runtime
from fabric_assets.notebook_source.notebook import Notebook

DEFAULT_RUNTIME: Runtime = "2.0"

_INSTALL = re.compile(
    r"[%!] ?(?:python3? -m )?(?:pip3?|conda) +install\b(?P<arguments>.*)",
)
_PACKAGE_NAME = re.compile(r"[\w.-]+")
# These come with the runtime, or only work on Fabric and are stood in for.
_PROVIDED = re.compile(
    r"(?i)(semantic[-_]link.*|sempy.*|(dummy-)?notebookutils|delta[-_]spark|pyspark|pip|python)",
)
_OPTIONS_WITH_A_VALUE = (
    "-c",
    "--channel",
    "--progress-bar",
    "--upgrade-strategy",
)
# With these, a name may mean a private package, and the public one of that name a
# stranger's.
_OTHER_INDEXES = (
    "-i",
    "--index-url",
    "--extra-index-url",
    "-f",
    "--find-links",
)


@dataclass(frozen=True)
class Environment:
    runtime: Runtime = DEFAULT_RUNTIME
    reason: str = "it is Fabric's default"  # for that runtime
    # Each is a requirement as pip takes it, or the path of a wheel or a requirements
    # file.
    libraries: tuple[str, ...] = ()
    spark_settings: Mapping[str, Any] = field(default_factory=dict)


def environment_of(notebook: Notebook, folder: Folder | None) -> Environment:
    """Works out what a notebook needs in order to run.

    That comes from its Environment item, the workspace's settings and its `%pip` lines.
    """
    inline_libraries = _inline_libraries(notebook)
    if folder is None:
        return Environment(libraries=tuple(inline_libraries))

    runtime = DEFAULT_RUNTIME
    reason = Environment.reason
    if folder.local.runtime:
        runtime = folder.local.runtime
        reason = "`runtime` says so"

    compute = {}
    item_libraries = []
    item = folder.find("Environment", notebook.environment_id)
    if item:
        compute = _read_yaml(item.path / "Setting/Sparkcompute.yml")
        version = str(compute.get("runtime_version") or "")
        if version:
            runtime = "1.3" if version.startswith("1.") else "2.0"
            reason = f"the Environment {item.name} has {version}"
        item_libraries = list(_libraries_of(item))
    return Environment(
        runtime=runtime,
        reason=reason,
        libraries=(*item_libraries, *folder.local.libraries, *inline_libraries),
        spark_settings=compute.get("spark_conf") or {},
    )


def _inline_libraries(notebook: Notebook) -> list[str]:
    """Returns the libraries from its `%pip` lines that can be installed ahead."""
    libraries = []
    for cell in notebook.code_cells:
        for line in cell.code.splitlines():
            if _may_install_ahead(line):
                libraries += installed_by(line.strip()) or []
    return libraries


def _may_install_ahead(line: str) -> bool:
    """Whether a line's packages may be installed before the notebook starts.

    Any other line only checks, when it is reached, that its packages are there.
    """
    has_variable = "{" in line or "$" in line
    options = {word.partition("=")[0] for word in line.split()}
    return not has_variable and options.isdisjoint(_OTHER_INDEXES)


def installed_by(line: str) -> list[str] | None:
    """What a line such as `%pip install -q faker==30` installs.

    None for any other line.
    """
    install = _INSTALL.fullmatch(line)
    if not install:
        return None
    before_redirection = re.split(r"\s(\d?>|\||&)", install["arguments"])[0]
    try:
        words = iter(shlex.split(before_redirection, comments=True))
    except ValueError as error:
        raise SettingsError(f"Cannot read `{line[:20]}...`: {error}") from None
    libraries = []
    for word in words:
        if word in (*_OPTIONS_WITH_A_VALUE, *_OTHER_INDEXES):
            next(words, None)
        elif not word.startswith("-"):
            libraries.append(_as_pip_writes_it(word))
    return [library for library in libraries if not _is_provided(library)]


def _as_pip_writes_it(requirement: str) -> str:
    """Turns conda's `name=1.2` into `name==1.2.*`."""
    return re.sub(r"^([\w.-]+)=([\d.]+)$", r"\1==\2.*", requirement)


def _is_provided(library: str) -> bool:
    name = _PACKAGE_NAME.match(library)
    return bool(name and _PROVIDED.fullmatch(name[0]))


def _libraries_of(environment: Item) -> Iterator[str]:
    public = _read_yaml(
        environment.path / "Libraries/PublicLibraries/environment.yml",
    )
    for entry in public.get("dependencies") or ():
        listed = [entry]
        if isinstance(entry, dict):
            listed = entry.get("pip") or []
        for library in map(str, listed):
            if not (library.startswith("-") or _is_provided(library)):
                yield _as_pip_writes_it(library)
    for file in sorted(environment.path.glob("Libraries/CustomLibraries/*")):
        if file.name.endswith((".whl", ".tar.gz", ".py")):
            yield str(file)


def _read_yaml(path: Path) -> dict[str, Any]:
    import yaml

    if not path.is_file():
        return {}
    try:
        content = yaml.safe_load(path.read_text("utf-8-sig"))
        return dict(content or {})
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise SettingsError(f"Cannot read {path}: {error}") from None
