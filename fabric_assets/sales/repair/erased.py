"""Remembers who was erased, without their value, and keeps them out of all that is
written.
"""

import csv
import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl
from pydantic import BaseModel

from fabric_assets.ids import new_token
from fabric_assets.lakehouse.days import DAY
from fabric_assets.lakehouse.replacing import Content
from fabric_assets.lakehouse.tables import DataFile
from fabric_assets.sales.feed import Feed
from fabric_assets.sales.job.contract import Rules
from fabric_assets.sales.job.formats.layout import is_kept
from fabric_assets.sales.job.names import group_sources, key, snake_case
from fabric_assets.sales.stored_rows import RawRows
from fabric_assets.sales.tables import RawFacts

_IN_PLACE = "(erased)"


class Erasure(BaseModel, frozen=True):
    """As it is stored."""

    column: str
    also: list[str]  # grouped columns that are blanked too
    salt: str  # one for the feed, so that a value is hashed once for all erasures
    digest: str


def _digest(salt: str, value: str) -> str:
    return hashlib.sha256((salt + value.strip().lower()).encode()).hexdigest()


@dataclass(frozen=True)
class Erasures:
    feed: Feed
    known: Sequence[Erasure]

    @classmethod
    def of(cls, feed: Feed) -> "Erasures":
        files = feed.lakehouse.walk(feed.folder("erasures"))
        return cls(
            feed,
            [Erasure.model_validate_json(feed.lakehouse.read(f.path)) for f in files],
        )

    def remember(self, column: str, value: str, also: Iterable[str]) -> "Erasures":
        """Stores one more erasure, and returns it alone."""
        salt = self.known[0].salt if self.known else secrets.token_hex(16)
        new = Erasure(
            column=column, also=list(also), salt=salt, digest=_digest(salt, value)
        )
        path = f"{self.feed.folder('erasures')}/{new_token()}.json"
        self.feed.lakehouse.create(path, new.model_dump_json().encode())
        return Erasures(self.feed, [new])

    @cached_property
    def _raw(self) -> RawRows:
        return self.feed.raw_rows()

    @cached_property
    def _by_digest(self) -> Mapping[str, list[Erasure]]:
        found: dict[str, list[Erasure]] = {}
        for erasure in self.known:
            found.setdefault(erasure.digest, []).append(erasure)
        return found

    @cached_property
    def _salts(self) -> set[str]:
        return {erasure.salt for erasure in self.known}

    def _of(self, value: str, column: str | None = None) -> list[Erasure]:
        found = (
            e
            for salt in self._salts
            for e in self._by_digest.get(_digest(salt, value), ())
        )
        return [
            erasure
            for erasure in found
            if column is None or key(erasure.column) == key(column)
        ]

    def kept_columns(self, erasure: Erasure, text: Sequence[str]) -> set[str]:
        """The grouped ones, which the totals need."""
        groups = set(map(key, self.feed.settings.groups))
        groups -= set(map(key, [erasure.column, *erasure.also]))
        return {name for name in text if key(name) in groups}

    def blanked(
        self, file: DataFile, new_columns: Iterable[str] = ()
    ) -> tuple[pl.LazyFrame, pl.DataFrame] | None:
        """The rows of a file of raw_sales without these people, and the sources of
        their rows.
        """
        text = self._raw.text_columns(new_columns)
        rows = self._scan(file, new_columns)
        theirs: dict[str, list[pl.Expr]] = {}  # by the column to blank
        for column in {c for e in self.known for c in group_sources(e.column, text)}:
            values = rows.select(pl.col(column).drop_nulls().unique()).collect(
                engine="streaming"
            )
            for value in values[column]:
                for erasure in self._of(value, column):
                    for name in set(text) - self.kept_columns(erasure, text):
                        theirs.setdefault(name, []).append(
                            pl.col(column).eq_missing(value)
                        )
        if not theirs:
            return None
        blanks = [
            pl.when(~pl.any_horizontal(is_)).then(n).alias(n)
            for n, is_ in theirs.items()
        ]
        found = rows.filter(
            pl.any_horizontal(test for tests in theirs.values() for test in tests)
        )
        return (
            rows.drop("_path").with_columns(blanks),
            found.select("source_file").collect(),
        )

    def columns_to_borrow(self, rules: Rules) -> list[str]:
        """Those that SALES_KEEP_COLUMNS leaves out, but that a load needs to find these
        people.
        """
        return sorted({e.column for e in self.known if not is_kept(rules, e.column)})

    def applied_to(self, content: Content, borrowed: Sequence[str] = ()) -> Content:
        """For files that are not live yet, which are written again where they lie."""
        files = []
        dropped = [c for name in borrowed for c in group_sources(name, content.columns)]
        for file in content.files:
            if found := self.known and self.blanked(file, content.columns):
                content = replace(
                    content, entry=RawFacts(erased=True).recorded_in(content.entry)
                )
            if found or dropped:
                rows = (
                    found[0]
                    if found
                    else self._scan(file, content.columns).drop("_path")
                )
                files += self.feed.raw.write_rows(
                    rows.drop(dropped), file.first_day, file.path
                )
            else:
                files.append(file)
        columns = {
            name: kind for name, kind in content.columns.items() if name not in dropped
        }
        return replace(content, files=files, columns=columns)

    def _scan(self, file: DataFile, new_columns: Iterable[str]) -> pl.LazyFrame:
        types = {**dict.fromkeys(new_columns, pl.String()), **self._raw.state.schema}
        return self.feed.raw.scan(
            [file], {name: t for name, t in types.items() if name != DAY}
        )

    def can_search(self, file: DataFile) -> bool:
        columns = [
            c
            for e in self.known
            for c in group_sources(e.column, self._raw.text_columns())
        ]
        is_filled = pl.any_horizontal(pl.col(columns).is_not_null()).any()
        return bool(self._scan(file, ()).select(is_filled).collect().item())

    def redacted(self, text: str) -> str:
        """Messages quote a value as 'value'."""
        if not self.known:
            return text
        return re.sub(
            r"(?<=')[^']+(?=')", lambda v: _IN_PLACE if self._of(v[0]) else v[0], text
        )

    def _is_theirs(self, reject: Mapping[str, str]) -> bool:
        """Where a row's fields do not fit its header, any field counts, unless it is a
        number.
        """
        text = reject.get("text", "")
        columns = reject.get("columns", ())
        if delimiter := reject.get("delimiter"):
            [fields] = csv.reader([text], delimiter=delimiter, skipinitialspace=True)
            if len(fields) == len(columns):
                return any(map(self._of, fields, map(snake_case, columns)))
        fields = [field.strip(' "') for field in re.split("[,;|\t\n]", text)]
        return any(self._of(field) for field in fields if not field.isdigit())

    def remove_rejects(self, folder: str) -> int:
        lakehouse = self.feed.lakehouse
        removed = 0
        if self.known:
            for file in lakehouse.walk(folder):
                if file.name.endswith(".json"):
                    lines = lakehouse.read(file.path).splitlines(keepends=True)
                    others = [
                        line for line in lines if not self._is_theirs(json.loads(line))
                    ]
                    if len(others) < len(lines):
                        lakehouse.replace(file.path, b"".join(others))
                        removed += len(lines) - len(others)
        return removed
