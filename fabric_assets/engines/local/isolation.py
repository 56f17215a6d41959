"""Keeps one notebook from leaving anything to the next, though they share a process.

What can be put back is put back. After anything else the process is spent, and is not
used again.
"""

import builtins
import copy
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType

spent_because: list[str] = []

# Notebooks add methods to these, or replace them.
_OFTEN_PATCHED = {
    "pyspark.sql": (
        "DataFrame",
        "Column",
        "SparkSession",
        "DataFrameReader",
        "DataFrameWriter",
    ),
    "pandas": ("DataFrame", "Series"),
}


@contextmanager
def put_back_afterwards() -> Iterator[None]:
    """Restores imports, logging, warnings, pandas' options and patched classes."""
    with ExitStack() as stack:
        stack.enter_context(_imports())
        stack.enter_context(_logging())
        stack.enter_context(warnings.catch_warnings())
        stack.enter_context(_pandas_options())
        stack.enter_context(_attributes_of(builtins))
        for module, names in _OFTEN_PATCHED.items():
            if module in sys.modules:
                for name in names:
                    owner = getattr(sys.modules[module], name)
                    stack.enter_context(_attributes_of(owner))
        yield


@contextmanager
def _imports() -> Iterator[None]:
    """Forgets a notebook's own modules afterwards.

    Installed packages stay imported, which saves time.
    """
    path = list(sys.path)
    known = set(sys.modules)
    # Fabric's lakehouses get no __pycache__ from us.
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.path[:] = path
        sys.path_importer_cache.clear()
        roots = set(map(Path, path))
        new = {name: sys.modules[name] for name in sys.modules.keys() - known}
        for name in new:
            top = new.get(name.partition(".")[0])
            if top and not _is_installed(top, roots):
                del sys.modules[name]


def _is_installed(module: ModuleType, roots: set[Path]) -> bool:
    attributes = getattr(module, "__dict__", {})
    places = list(attributes.get("__path__", ()))
    if not places:  # it is no package
        places = [attributes.get("__file__")]
    return all(place is None or Path(place).parent in roots for place in places)


@contextmanager
def _logging() -> Iterator[None]:
    root = logging.getLogger()
    handlers = list(root.handlers)
    level = root.level
    known = set(root.manager.loggerDict)
    try:
        yield
    finally:
        root.handlers[:] = handlers
        root.setLevel(level)
        logging.disable(logging.NOTSET)
        for name in root.manager.loggerDict.keys() - known:
            is_a_librarys = (
                name != "__main__" and name.partition(".")[0] in sys.modules
            )
            if not is_a_librarys:
                del root.manager.loggerDict[name]


@contextmanager
def _pandas_options() -> Iterator[None]:
    try:
        yield
    finally:
        pandas = sys.modules.get("pandas")
        if pandas:
            config = pandas._config.config
            for name, option in config._registered_options.items():
                group, key = config._get_root(name)
                is_changed = group[key] != option.defval
                if is_changed and name not in config._deprecated_options:
                    pandas.set_option(name, copy.copy(option.defval))


@contextmanager
def _attributes_of(owner: object) -> Iterator[None]:
    before = dict(vars(owner))
    try:
        yield
    finally:
        for name in vars(owner).keys() - before.keys():
            delattr(owner, name)
        for name, value in before.items():
            if vars(owner).get(name) is not value:
                setattr(owner, name, value)
