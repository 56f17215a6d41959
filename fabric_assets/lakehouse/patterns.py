"""Paths with wildcards and dates, such as `Files/sales/{date:%Y/%m}/shop-*-{date}.csv`."""

import posixpath
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path

from fabric_assets.lakehouse.files import STATE, File, Lakehouse

_DATE = re.compile(r"\{date(?::([^}]*))?\}")
_DIRECTIVES = {
    "Y": "[0-9]{4}",
    "y": "[0-9]{2}",
    "m": "[0-9]{2}",
    "d": "[0-9]{2}",
    "j": "[0-9]{3}",
    "b": "[A-Za-z]{3}",
    "B": "[A-Za-z]+",
    "-m": "[0-9]{1,2}",
    "-d": "[0-9]{1,2}",
}
_MARK = "\0"  # stands for the % of a directive, so that any other % is text
_TOKEN = re.compile(rf"{_MARK}-?.|\[[^\]]+\]|.", re.DOTALL)
# What editors, uploads and Spark leave beside real files. A wildcard does not match these.
_LITTER = re.compile(
    r"(?i)^(\.|~\$|_SUCCESS$|_started_|_committed_)|\.(tmp|part|partial|filepart|crdownload)$"
)

Parts = dict[str, str]  # the text found for each directive so far


@dataclass(frozen=True)
class Match:
    root: Lakehouse
    file: File
    name: str  # the path below the pattern's fixed folders
    day: date | None

    @property
    def uri(self) -> str:
        return self.root.uri(self.file.path)


class Pattern:
    def __init__(self, text: str) -> None:
        self.text = text
        marked = _DATE.sub(lambda found: (found[1] or "%Y-%m-%d").replace("%", _MARK), text)
        self._marked = str(Path(marked).expanduser()) if marked.startswith("~") else marked
        directives = set(re.findall(f"{_MARK}(-?.)", marked))
        self.is_daily = bool(_DATE.search(text))
        if unknown := directives - set(_DIRECTIVES):
            raise ValueError(f"%{unknown.pop()} is not supported; use %{' %'.join(_DIRECTIVES)}")
        letters = {directive[-1] for directive in directives}
        has_day = "j" in letters or ("d" in letters and letters & set("mbB"))
        if self.is_daily and not (letters & set("Yy") and has_day):
            raise ValueError("{date} must give the year, the month and the day")

    def render(self, day: date) -> str:
        return _DATE.sub(lambda found: day.strftime(found[1] or "%Y-%m-%d"), self.text)

    def day_of(self, name: str) -> date | None:
        """The day in a file's own name, if it has this pattern's form."""
        parts = _match(self._marked.rpartition("/")[2], name, {})
        return _day(parts) if parts and len(parts) > 1 else None

    def find(self, lakehouse: Lakehouse, near: Collection[date] | None = None) -> Iterator[Match]:
        """Matching files. Folders named for other days than those `near` are not opened."""
        root, path = lakehouse, self._marked
        if path.startswith("../"):
            path = posixpath.normpath(f"{lakehouse.native_root}/{path}")
        if "://" in path or Path(path).is_absolute():
            root, path = lakehouse.elsewhere(path)
        segments = posixpath.normpath(path).split("/")
        fixed: list[str] = []
        while len(segments) > 1 and not re.search(rf"[*?\[{_MARK}]", segments[0]):
            fixed.append(segments.pop(0))
        base = "/".join(fixed)
        seen = set()
        for file, parts in _walk(root, base, segments, {}, near):
            day = _day(parts)
            if file.path not in seen and (day or not self.is_daily):
                seen.add(file.path)
                yield Match(root, file, file.path.removeprefix(f"{base}/"), day)


def _walk(
    root: Lakehouse, folder: str, segments: list[str], parts: Parts, near: Collection[date] | None
) -> Iterator[tuple[File, Parts]]:
    segment, *rest = segments
    folders, files = root.children(folder)
    if segment == "**":
        yield from _walk(root, folder, rest or ["*"], parts, near)
    elif not rest:
        for file in files:
            if (found := _match(segment, file.name, parts)) is not None:
                yield file, found
    for child in folders:
        found = _match(segment, child.rpartition("/")[2], parts)
        if found is None or child.endswith(STATE) or not _could_be(found, near):
            continue
        if segment == "**":
            yield from _walk(root, child, segments, parts, near)
        elif rest or not segment.endswith("*"):  # a folder stands for the files in it
            yield from _walk(root, child, rest or ["*"], found, near)


def _match(segment: str, name: str, parts: Parts) -> Parts | None:
    if name == segment:
        return parts
    if not re.search(rf"[*?\[{_MARK}]", segment) or (_LITTER.search(name) and "*" in segment):
        return None
    pattern, directives = "", []
    for token in _TOKEN.findall(segment):
        if token[0] == _MARK:
            directives.append(token[1:])
            pattern += f"({_DIRECTIVES[token[1:]]})"
        elif len(token) > 1:  # brackets are a set of characters, or part of the name
            members = re.escape(token[1:-1]).replace(r"\-", "-")
            is_set = re.fullmatch(r"!?(?:0-9|a-z|A-Z|[^-]|[0-9]-[0-9])+", token[1:-1])
            as_set = f"|[{re.sub('^!', '^', members)}]" if is_set else ""
            pattern += f"(?:{re.escape(token)}{as_set})"
        else:
            pattern += {"*": ".*?", "?": "."}.get(token, re.escape(token))
    # Ignoring case, so that a shop that saves .CSV is not left out without a word.
    found = re.fullmatch(pattern, name, re.IGNORECASE | re.DOTALL)
    if not found:
        return None
    merged = dict(parts)
    for directive, text in zip(directives, found.groups(), strict=True):
        if merged.setdefault(directive, text) != text:
            return None
    return merged


def _could_be(parts: Parts, near: Collection[date] | None) -> bool:
    def fits(day: date) -> bool:
        return all(
            day.strftime(f"%{directive[-1]}").lstrip("0").lower() == text.lstrip("0").lower()
            for directive, text in parts.items()
        )

    return near is None or not parts or any(map(fits, near))


def _day(parts: Parts) -> date | None:
    by_letter = {directive[-1]: text for directive, text in parts.items()}
    if not by_letter.keys() & set("Yy"):
        return None
    try:
        form = " ".join(f"%{letter}" for letter in by_letter)
        return datetime.strptime(" ".join(by_letter.values()), form).date()  # noqa: DTZ007
    except ValueError:
        return None
