"""Paths with wildcards and dates, such as `Files/sales/{date:%Y/%m}/shop-*-{date}.csv`."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from fabric_assets.lakehouse.catalog import LOG, DeltaFile, live_files
from fabric_assets.lakehouse.files import (
    STATE,
    File,
    Lakehouse,
    NameTest,
    is_addressable,
)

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
_WILDCARD = re.compile(rf"[*?\[{_MARK}]")
# What editors, uploads, operating systems and Spark leave beside real files. `*` passes
# over these.
_LITTER = re.compile(
    r"^(\.|~\$|_SUCCESS$|_started_|_committed_)"
    r"|(\.(tmp|part|partial|filepart|crdownload)|:Zone\.Identifier|~)$"
    r"|^(Icon\r|(eh)?thumbs\.db|desktop\.ini|__MACOSX|@eaDir|lost\+found)$"
    r"|^(\$RECYCLE\.BIN|System Volume Information)$",
    re.IGNORECASE,
)
# What may follow a date within one number: nothing, or a time of day such as 2359 or
# 235959.
_END_OF_DATE = re.compile(
    r"(([01]\d|2[0-3])([0-5]\d([0-5]\d(\d{3}){0,2})?)?)?(?!\d)",
)
# Ignoring case, so that a shop that saves .CSV is not left out without a word.
_FLAGS = re.IGNORECASE | re.DOTALL
_FIRST_PLAUSIBLE_YEAR = 1970
_REMEMBERED_NAMES = 20_000  # a sensor meets the same names at every tick


@dataclass(frozen=True)
class _Reading:
    """One way in which a path fits the pattern so far."""

    # The text found for each directive.
    parts: dict[str, str] = field(default_factory=dict)
    # The date was cut out of a longer run of digits.
    splits_number: bool = False


@dataclass(frozen=True)
class Match:
    """A file that fits a pattern, with the day that its path gives."""

    root: Lakehouse
    file: File
    name: str  # the path below the pattern's fixed folders
    day: date | None
    # Why the file must not be read, which fails its day.
    fault: str | None = None

    @property
    def uri(self) -> str:
        return self.root.uri(self.file.path)

    @property
    def folder_values(self) -> dict[str, str | None]:
        """What the file's partition folders say of its rows, as in `store=Faro/part-0.parquet`."""
        if isinstance(self.file, DeltaFile):
            return dict(self.file.partition_values)
        return values_of_folders(self.file.path)


def values_of_folders(path: str) -> dict[str, str | None]:
    """The values of the `column=value` folders right above a file.

    Example:
        values_of_folders("sales/store=Faro/a.csv") == {"store": "Faro"}
    """
    folders = path.split("/")[:-1]
    innermost_first = list(
        takewhile(lambda name: "=" in name[1:], reversed(folders)),
    )
    values = {}
    for folder in reversed(innermost_first):
        column, text = map(unquote, folder.split("=", 1))
        values[column] = None if text == "__HIVE_DEFAULT_PARTITION__" else text
    return values


class Pattern:
    """An input's path, which may have wildcards and `{date}`.

    Raises ValueError if its date could not tell a day.

    Example:
        Pattern("Files/sales/shop-*-{date}.csv").find(lakehouse)
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.is_daily = bool(_DATE.search(text))
        marked = _DATE.sub(
            lambda match: _format_of(match).replace("%", _MARK),
            text,
        )
        self._marked = (
            str(Path(marked).expanduser()) if marked.startswith("~") else marked
        )

        directives = set(re.findall(f"{_MARK}(-?.)", marked))
        if unknown := directives - set(_DIRECTIVES):
            raise ValueError(
                f"%{unknown.pop()} is not supported; use %{' %'.join(_DIRECTIVES)}",
            )
        letters = {directive[-1] for directive in directives}
        has_year = letters & set("Yy")
        has_month = letters & set("mbB")
        has_day = "j" in letters or ("d" in letters and has_month)
        if self.is_daily and not (has_year and has_day):
            raise ValueError("{date} must give the year, the month and the day")

    def render(self, day: date) -> str:
        """The pattern with a day written in. Its wildcards stay."""
        return _DATE.sub(
            lambda match: day.strftime(_format_of(match)),
            self.text,
        )

    def day_of(self, name: str) -> date | None:
        """The day in a file's own name, if it has this pattern's form."""
        last_segment = _segment(_name(self._marked))
        days = _days(last_segment.readings(name, [_Reading()]))
        return days[0] if len(days) == 1 else None

    def find(
        self,
        lakehouse: Lakehouse,
        near: Set[date] | None = None,
    ) -> Iterator[Match]:
        """The files that fit. Those of other days than the ones `near` may be left out.

        A file whose name fits several days comes once for each of them, with a fault.
        """
        root, base, segments = self._split(lakehouse)
        readings_of: dict[File, list[_Reading]] = defaultdict(list)
        listing = _listing(root, base)
        for file, readings in _walk(
            root,
            listing,
            base,
            segments,
            [_Reading()],
            near,
        ):
            readings_of[file] += readings

        for file, readings in readings_of.items():
            days = _days(readings)
            name = _escaped(file.path.removeprefix(f"{base}/"))
            fault = None
            if not is_addressable(file.path):
                file = replace(file, path=_escaped(file.path))
                fault = (
                    f"{name} cannot be read, because its path holds a control character"
                    " or is not UTF-8. Rename it."
                )
            elif len(days) > 1:
                fault = (
                    f"The name {name} fits more than one day:"
                    f" {' and '.join(map(str, days))}. Rename the file, or add the text"
                    f" next to the date to {self.text}."
                )
            if self.is_daily:
                yield from (Match(root, file, name, day, fault) for day in days)
            else:
                yield Match(root, file, name, None, fault)

    def _split(self, lakehouse: Lakehouse) -> tuple[Lakehouse, str, list[str]]:
        """Where the pattern starts, its folders before any wildcard, and the other segments."""
        root = lakehouse
        path = self._marked
        if path.startswith("../"):
            path = posixpath.normpath(f"{lakehouse.native_root}/{path}")
        if "://" in path or Path(path).is_absolute():
            root, path = lakehouse.elsewhere(path)
        segments = posixpath.normpath(path).split("/")
        fixed: list[str] = []
        while len(segments) > 1 and not _WILDCARD.search(segments[0]):
            fixed.append(segments.pop(0))
        return root, "/".join(fixed), segments


def _format_of(placeholder: re.Match[str]) -> str:
    """The strftime format of `{date}` or `{date:%Y%m%d}`."""
    return placeholder[1] or "%Y-%m-%d"


class _Segment:
    """The part of a pattern between two slashes."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens: list[str] = _TOKEN.findall(text)
        forms = [_regex(token) for token in self._tokens]
        self._forms = [re.compile(form, _FLAGS) for form in forms]
        # For each token, all that follows it. The first entry is the whole segment.
        self._rests = [
            re.compile("".join(forms[n:]), _FLAGS)
            for n in range(len(forms) + 1)
        ]
        self._has_wildcard = bool(_WILDCARD.search(text))
        self._last_directive = max(
            (n for n, token in enumerate(self._tokens) if token[0] == _MARK),
            default=-1,
        )

    def readings(self, name: str, so_far: list[_Reading]) -> list[_Reading]:
        """Every way in which `name` fits, and agrees with the folders above it."""
        if name == self._text:
            return so_far
        if not self._has_wildcard or (
            "*" in self._text and _LITTER.search(name)
        ):
            return []
        if not self._rests[0].fullmatch(name):
            return []
        # Keyed by how much of the name the tokens have used. Equal readings are kept
        # once.
        reached = {0: so_far}
        for index in range(self._last_directive + 1):
            advanced: dict[int, list[_Reading]] = {}
            for start, readings in reached.items():
                for end in self._ends(index, name, start):
                    kept = advanced.setdefault(end, [])
                    for reading in readings:
                        longer = self._extend(reading, index, name, start, end)
                        if longer and longer not in kept:
                            kept.append(longer)
            reached = advanced
        return [
            reading for readings in reached.values() for reading in readings
        ]

    def _ends(self, index: int, name: str, start: int) -> Iterator[int]:
        """Where the token can end so that the rest of the name still fits."""
        form = self._forms[index]
        rest = self._rests[index + 1]
        longest = form.match(name, start)
        for end in range(start, longest.end() + 1 if longest else start):
            if form.fullmatch(name, start, end) and rest.fullmatch(name, end):
                yield end

    def _extend(
        self,
        reading: _Reading,
        index: int,
        name: str,
        start: int,
        end: int,
    ) -> _Reading | None:
        """A reading with one more token, which takes `name[start:end]`.

        None if that contradicts it, as a folder of 2025 does a file of 2026.
        """
        token = self._tokens[index]
        text = name[start:end].lower()
        if token[0] != _MARK:
            return reading
        if reading.parts.get(token[1:], text) != text:
            return None
        after_star = self._tokens[index - 1 : index] == ["*"]
        before_star = self._tokens[index + 1 : index + 2] == ["*"]
        splits_number = text.isdigit() and (
            (after_star and name[start - 1 : start].isdigit())
            or (before_star and not _END_OF_DATE.match(name, end))
        )
        return _Reading(
            {**reading.parts, token[1:]: text},
            reading.splits_number or splits_number,
        )


_segment = lru_cache(maxsize=256)(_Segment)


@lru_cache(maxsize=_REMEMBERED_NAMES)
def _first_readings(
    segment: str,
    name: str,
) -> tuple[list[_Reading], set[date]]:
    """The readings of a name that lies below no dated folder, and their days."""
    readings = _segment(segment).readings(name, [_Reading()])
    return readings, set(
        filter(None, (_day(reading.parts) for reading in readings)),
    )


def _regex(token: str) -> str:
    """The regular expression for a directive, a wildcard, a character or brackets."""
    if token[0] == _MARK:
        return _DIRECTIVES[token[1:]]
    if len(token) == 1:
        return {"*": ".*", "?": "."}.get(token, re.escape(token))

    # Brackets may be part of the name, as in `sales [final].csv`, or a set of
    # characters.
    forms = [re.escape(token)]
    inside = token[1:-1]
    if re.fullmatch(r"!?(?:0-9|a-z|A-Z|[^-]|[0-9]-[0-9])+", inside):
        members = re.escape(inside).replace(r"\-", "-")
        forms.append(f"[{re.sub('^!', '^', members)}]")
    return f"(?:{'|'.join(forms)})"


# A folder's folders and files. Files whose names fail the test may be left out.
Listing = Callable[[str, NameTest | None], tuple[list[str], list[File]]]


def _of_delta_table(root: Lakehouse, table: str) -> Listing:
    """A listing of only what the table's log says is live."""
    files_in: dict[str, list[File]] = defaultdict(list)
    # As sets that keep their order.
    folders_in: dict[str, dict[str, None]] = defaultdict(dict)
    for file in live_files(root, table):
        folder = _parent(file.path)
        files_in[folder].append(file)
        while len(folder) > len(table):
            folders_in[_parent(folder)][folder] = None
            folder = _parent(folder)
    return lambda folder, _: (list(folders_in[folder]), files_in[folder])


def _parent(path: str) -> str:
    return path.rpartition("/")[0]


def _name(path: str) -> str:
    return path.rpartition("/")[2]


def _listing(root: Lakehouse, base: str) -> Listing:
    """How to list `base`: by a table's log if it is one of that table's partitions."""
    table = base
    while "=" in _name(table):
        table = _parent(table)
    if table == base:
        return root.children
    _, log = root.children(f"{table}/{LOG}".lstrip("/"))
    return _of_delta_table(root, table) if log else root.children


def _walk(
    root: Lakehouse,
    children: Listing,
    folder: str,
    segments: list[str],
    so_far: list[_Reading],
    near: Set[date] | None,
) -> Iterator[tuple[File, list[_Reading]]]:
    """Each file below `folder` that fits the remaining segments, with its readings.

    `so_far` holds the readings of the folders above.
    """
    segment, *rest = segments

    def may_be_near(name: str) -> bool:
        _, days = _first_readings(segment, name)
        return near is None or not days or not days.isdisjoint(near)

    # Then a file's own name gives its whole day, and its readings can be cached.
    name_decides = not rest and segment != "**" and so_far == [_Reading()]
    folders, files = children(
        folder,
        may_be_near if name_decides and near else None,
    )

    if any(_name(child) == LOG for child in folders):
        # A table stands for all its files, in whatever folders they lie.
        if not rest and segment != "**":
            segments = ["**", segment]
        yield from _walk(
            root,
            _of_delta_table(root, folder),
            folder,
            segments,
            so_far,
            near,
        )
        return

    if segment == "**":
        # Every folder below is opened anyway, and a path must be read alike whatever is
        # `near`.
        yield from _walk(root, children, folder, rest or ["*"], so_far, None)
    elif not rest:
        for file in files:
            if not name_decides:
                readings = _segment(segment).readings(file.name, so_far)
            elif may_be_near(file.name):
                readings, _ = _first_readings(segment, file.name)
            else:
                continue
            if readings:
                yield file, readings

    for child in folders:
        readings = _segment(segment).readings(_name(child), so_far)
        if child.endswith(STATE) or not any(
            _could_be(one, near) for one in readings
        ):
            continue
        # A folder stands for the files in it, and in its partitions such as
        # `store=Faro`.
        is_partition = segment == "*" and "=" in _name(child)
        if segment == "**":
            yield from _walk(root, children, child, segments, so_far, near)
        elif rest or not segment.endswith("*") or is_partition:
            yield from _walk(
                root,
                children,
                child,
                rest or ["*"],
                readings,
                near,
            )


def _could_be(reading: _Reading, near: Set[date] | None) -> bool:
    """Whether the parts of a date that are read so far fit any day that is `near`."""

    def fits(day: date) -> bool:
        return all(
            day.strftime(f"%{directive[-1]}").lstrip("0").lower()
            == text.lstrip("0")
            for directive, text in reading.parts.items()
        )

    return near is None or not reading.parts or any(map(fits, near))


def _days(readings: list[_Reading]) -> list[date]:
    """The days that a path may stand for.

    A day from 1970 to next year beats any other. Then a date that stands alone beats
    one that is cut out of a longer number.
    """
    next_year = datetime.now(UTC).year + 1
    by_rank: dict[tuple[bool, bool], set[date]] = {}
    for reading in readings:
        if day := _day(reading.parts):
            implausible = not _FIRST_PLAUSIBLE_YEAR <= day.year <= next_year
            by_rank.setdefault((implausible, reading.splits_number), set()).add(
                day,
            )
    return sorted(by_rank[min(by_rank)]) if by_rank else []


def _escaped(path: str) -> str:
    """Spells out the bytes that are not UTF-8, and control characters."""
    text = path.encode(errors="surrogateescape").decode(
        errors="backslashreplace",
    )
    return re.sub(
        r"[\x00-\x1f\x7f]",
        lambda control: f"\\x{ord(control[0]):02x}",
        text,
    )


def _day(parts: dict[str, str]) -> date | None:
    """The day that these parts give, if they are enough and there is such a day."""
    by_letter = {directive[-1]: text for directive, text in parts.items()}
    if not by_letter.keys() & set("Yy"):
        return None
    try:
        form = " ".join(f"%{letter}" for letter in by_letter)
        return datetime.strptime(" ".join(by_letter.values()), form).date()  # noqa: DTZ007
    except ValueError:
        return None
