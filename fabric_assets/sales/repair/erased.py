"""Remembers who was erased, without their value, and keeps them out of new rows."""

import csv
import hashlib
import json
import re
import secrets
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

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
    """One erased value of one column, as it is stored: by its salted hash."""

    column: str
    also: list[str]  # grouped columns that are blanked too
    # One for the feed, so that a value is hashed once for all erasures.
    salt: str
    digest: str


def _digest(salt: str, value: str) -> str:
    return hashlib.sha256((salt + value.strip().lower()).encode()).hexdigest()


@dataclass(frozen=True)
class Erasures:
    """Some of a feed's erasures, and what they do to rows, rejects and messages."""

    feed: Feed
    known: Sequence[Erasure]

    @classmethod
    def of(cls, feed: Feed) -> "Erasures":
        """All that a feed has stored."""
        known = [
            Erasure.model_validate_json(feed.lakehouse.read(file.path))
            for file in feed.lakehouse.walk(feed.folder("erasures"))
        ]
        return cls(feed, known)

    def remember(
        self,
        column: str,
        value: str,
        also: Iterable[str],
    ) -> "Erasures":
        """Stores one more erasure, and returns it alone."""
        salt = self.known[0].salt if self.known else secrets.token_hex(16)
        new = Erasure(
            column=column,
            also=list(also),
            salt=salt,
            digest=_digest(salt, value),
        )
        path = f"{self.feed.folder('erasures')}/{new_token()}.json"
        self.feed.lakehouse.create(path, new.model_dump_json().encode())
        return Erasures(self.feed, [new])

    @cached_property
    def _raw(self) -> RawRows:
        return self.feed.raw_rows()

    @cached_property
    def _by_digest(self) -> Mapping[str, list[Erasure]]:
        by_digest: dict[str, list[Erasure]] = {}
        for erasure in self.known:
            by_digest.setdefault(erasure.digest, []).append(erasure)
        return by_digest

    @cached_property
    def _salts(self) -> set[str]:
        return {erasure.salt for erasure in self.known}

    def _of(self, value: str, column: str | None = None) -> list[Erasure]:
        """The erasures of this value, in one column or in any."""
        erasures: list[Erasure] = []
        for salt in self._salts:
            erasures += self._by_digest.get(_digest(salt, value), ())
        if column is None:
            return erasures
        return [
            erasure
            for erasure in erasures
            if key(erasure.column) == key(column)
        ]

    def _searched_columns(self, text: Sequence[str]) -> list[str]:
        """Those of the `text` columns in which an erased value may stand."""
        return [
            column
            for erasure in self.known
            for column in group_sources(erasure.column, text)
        ]

    def kept_columns(self, erasure: Erasure, text: Sequence[str]) -> set[str]:
        """The columns that an erasure leaves: the grouped ones, which the totals need."""
        groups = set(map(key, self.feed.settings.groups))
        groups -= set(map(key, [erasure.column, *erasure.also]))
        return {name for name in text if key(name) in groups}

    def blanked(
        self,
        file: DataFile,
        new_columns: Iterable[str] = (),
    ) -> tuple[pl.LazyFrame, pl.DataFrame] | None:
        """A raw file's rows with these people's blanked, and the input file of each of theirs.

        None if the file has no row of theirs.
        """
        text = self._raw.text_columns(new_columns)
        rows = self._scan(file, new_columns)
        # By the column to blank.
        conditions: dict[str, list[pl.Expr]] = defaultdict(list)
        for column in set(self._searched_columns(text)):
            distinct = rows.select(pl.col(column).drop_nulls().unique())
            for value in distinct.collect(engine="streaming")[column]:
                for erasure in self._of(value, column):
                    for name in set(text) - self.kept_columns(erasure, text):
                        conditions[name].append(
                            pl.col(column).eq_missing(value),
                        )
        if not conditions:
            return None

        blanks = [
            pl.when(~pl.any_horizontal(is_theirs)).then(name).alias(name)
            for name, is_theirs in conditions.items()
        ]
        their_rows = rows.filter(pl.any_horizontal(chain(*conditions.values())))
        sources = their_rows.select("source_file").collect()
        return rows.drop("_path").with_columns(blanks), sources

    def columns_to_borrow(self, rules: Rules) -> list[str]:
        """The columns that a load needs to find these people, but is not to keep."""
        return sorted(
            {
                erasure.column
                for erasure in self.known
                if not is_kept(rules, erasure.column)
            },
        )

    def applied_to(
        self,
        content: Content,
        borrowed: Sequence[str] = (),
    ) -> Content:
        """Blanks these people in files that are not live yet, and drops borrowed columns.

        The files are written again where they lie.
        """
        dropped = [
            column
            for name in borrowed
            for column in group_sources(name, content.columns)
        ]
        entry = content.entry
        files = []
        for file in content.files:
            blanked = (
                self.blanked(file, content.columns) if self.known else None
            )
            if blanked:
                rows, _ = blanked
                entry = RawFacts(erased=True).recorded_in(entry)
            elif dropped:
                rows = self._scan(file, content.columns).drop("_path")
            else:
                files.append(file)
                continue
            files += self.feed.raw.write_rows(
                rows.drop(dropped),
                file.first_day,
                file.path,
            )
        columns = {
            name: kind
            for name, kind in content.columns.items()
            if name not in dropped
        }
        return replace(content, entry=entry, files=files, columns=columns)

    def _scan(self, file: DataFile, new_columns: Iterable[str]) -> pl.LazyFrame:
        types = {
            **dict.fromkeys(new_columns, pl.String()),
            **self._raw.state.schema,
        }
        types.pop(DAY, None)  # it is in the folder's name
        return self.feed.raw.scan([file], types)

    def can_search(self, file: DataFile) -> bool:
        """Whether a file has any value in the columns by which these people are known."""
        columns = self._searched_columns(self._raw.text_columns())
        is_filled = pl.any_horizontal(pl.col(columns).is_not_null()).any()
        return bool(self._scan(file, ()).select(is_filled).collect().item())

    def redacted(self, text: str) -> str:
        """A message without the erased values, which it would quote as 'value'."""

        def hidden(quoted: re.Match[str]) -> str:
            return _IN_PLACE if self._of(quoted[0]) else quoted[0]

        if not self.known:
            return text
        return re.sub(r"(?<=')[^']+(?=')", hidden, text)

    def _is_theirs(self, reject: Mapping[str, str]) -> bool:
        """Whether a rejected row is one of these people's.

        Where its fields do not fit the header, any field counts, unless it is a number.
        """
        text = reject.get("text", "")
        columns = reject.get("columns", ())
        if delimiter := reject.get("delimiter"):
            [fields] = csv.reader(
                [text],
                delimiter=delimiter,
                skipinitialspace=True,
            )
            if len(fields) == len(columns):
                return any(map(self._of, fields, map(snake_case, columns)))
        fields = [field.strip(' "') for field in re.split("[,;|\t\n]", text)]
        return any(self._of(field) for field in fields if not field.isdigit())

    def remove_rejects(self, folder: str) -> int:
        """Takes these people's rows out of the files of rejects, and returns how many."""
        if not self.known:
            return 0
        lakehouse = self.feed.lakehouse
        removed = 0
        for file in lakehouse.walk(folder):
            if not file.name.endswith(".json"):
                continue
            lines = lakehouse.read(file.path).splitlines(keepends=True)
            others = [
                line for line in lines if not self._is_theirs(json.loads(line))
            ]
            if len(others) < len(lines):
                lakehouse.replace(file.path, b"".join(others))
                removed += len(lines) - len(others)
        return removed
