"""Takes rows through Spark for what needs it: SALES_DERIVED, SALES_FILTER and joining orders."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import (
    DateType,
    NumericType,
    TimestampNTZType,
    TimestampType,
)

from fabric_assets.sales.job import fates
from fabric_assets.sales.job.cluster import (
    AnswerT,
    Cluster,
    consumed,
    transformed,
)
from fabric_assets.sales.job.contract import Refusal, Request
from fabric_assets.sales.job.failures import failing, is_outside_fault, summary
from fabric_assets.sales.job.formats import layout as columns
from fabric_assets.sales.job.formats.source import Source, Sources, plan_tasks
from fabric_assets.sales.job.names import (
    grouped,
    key,
    numbered_names,
    shorten,
    snake_case,
    with_numbered_names,
)
from fabric_assets.sales.job.orders import with_orders_joined
from fabric_assets.sales.job.rows import (
    ORIGIN,
    TEXT,
    records_of,
    row_types,
    typed,
)
from fabric_assets.sales.job.values.text import TYPED

FILTER_ADVICE = "A file's columns are text: compare one as a number with try_cast(name as double)."
_ANSI = "spark.sql.ansi.enabled"
_TYPES = NumericType | DateType | TimestampType | TimestampNTZType
# Finding each takes several passes; with more, the filter itself is wrong.
_MAX_DATES = 3
_MAX_FILES = 8


def _text(column: str) -> Column:
    text = F.trim(F.replace(F.col(f"`{column}`"), F.lit(TYPED)))
    return F.when(text != "", text)


def _seeing(frame: DataFrame, scope: Mapping[str, Column]) -> DataFrame:
    """Only `scope` can be named. The frame's own columns wait in `_row`."""
    return frame.select(
        F.struct("*").alias("_row"),
        *(c.alias(n) for n, c in scope.items()),
    )


def _if_well_formed(sql: str) -> Column:
    """A malformed row's cells are in the wrong places, and could make an expression raise."""
    return F.when(F.col("_row._fault").isNull(), F.expr(sql))


def _first_line(error: Exception) -> str:
    return shorten(str(error).strip().splitlines()[0], 300)


def _by_kind(sources: Sources) -> list[Sources]:
    return list(
        map(dict, grouped(sources.items(), lambda item: item[1].kind).values()),
    )


@dataclass
class SparkRows:
    """Takes rows through Spark, for SALES_DERIVED, SALES_FILTER and SALES_AMOUNT_PER=order.

    Attributes:
        refuse: Takes a file's name, and the message that is to follow it.
        unfiltered: By source, the dates on which SALES_FILTER raises. Their rows skip
            it, and fail their days.
    """

    cluster: Cluster
    request: Request
    refuse: Callable[[str, str], None]
    unfiltered: dict[int, set[str]] = field(default_factory=dict)

    def consume(
        self,
        given: Sources,
        work: Callable[[Iterator[pa.Table]], AnswerT],
    ) -> list[AnswerT]:
        """Hands the rows to `work`, without those of files on which the user's SQL fails."""
        rules = self.request.rules
        sources = dict(given)
        frames = []
        for group in _by_kind(given):
            try:
                frames.append(self._filtered(self._typed(group), group))
            except Refusal as refusal:
                for number in group:
                    self.refuse(sources.pop(number).name, str(refusal))
        if not frames:
            return []

        rows = _union(frames)
        try:
            return consumed(
                with_orders_joined(rows)
                if rules.amount_per == "order"
                else rows,
                work,
            )
        except Exception as error:
            if not rules.has_sql or is_outside_fault(error):
                raise
            blamed = [
                file
                for group in _by_kind(sources)
                for file in self._blame(group)
            ]
            if not blamed:
                raise
        for number, cause in blamed:
            if cause:
                self.refuse(sources.pop(number).name, cause)
        return self.consume(sources, work)

    def _typed(self, group: Sources) -> DataFrame:
        """The typed rows of files of one kind, with their derived columns."""
        request = self.request
        layout = _layout_of(group)
        tasks = plan_tasks(group, self.cluster.cores, request.piece_bytes)
        schema = pa.schema(row_types(layout, request))
        read = partial(records_of, sources=group, rules=request.rules)
        as_typed = partial(typed, sources=group, request=request)
        if not request.rules.derived:
            return self.cluster.rows(
                lambda task: map(as_typed, read(task)),
                tasks,
                schema,
            )

        names = (*layout.file_header, *layout.folder_columns)
        cells = {f"cell_{index}": pa.string() for index in range(len(names))}
        records = self.cluster.rows(read, tasks, pa.schema(ORIGIN | cells))
        # Spark fixes an expression's mode as it analyses it. A null then makes the row
        # a reject.
        self.cluster.spark.conf.set(_ANSI, "false")
        try:
            derived = self._with_derived(records, names)
            return transformed(derived, lambda batch: [as_typed(batch)], schema)
        finally:
            self.cluster.spark.conf.set(_ANSI, "true")

    def _with_derived(
        self,
        records: DataFrame,
        names: Sequence[str],
    ) -> DataFrame:
        """Adds a cell for each derived column.

        They see the file's as text, by either name.
        """
        scope = {
            "source_file": F.col("_file"),
            "batch_date": F.col("_file_day").cast("date"),
        }
        for index, name in numbered_names(names).items():
            scope[name] = _text(f"cell_{index}")
        for spelling in (snake_case, str.lower):
            for index, name in enumerate(names):
                if spelling(name):
                    scope[spelling(name)] = _text(f"cell_{index}")
        visible = _seeing(records, scope)

        cells = []
        derived = self.request.rules.derived
        for index, (name, sql) in enumerate(derived.items(), len(names)):
            try:
                sql = with_numbered_names(sql, names, among=range(len(names)))
                cell = _as_cell(visible, sql).alias(f"cell_{index}")
                # This raises for a sum, say, which has no one row.
                visible.select("_row", cell)
            except (AnalysisException, ValueError) as error:
                cause = f"'{shorten(name)}': {_first_line(error)}"
                raise Refusal(f"cannot give SALES_DERIVED's {cause}") from None
            cells.append(cell)
        return visible.select("_row.*", *cells)

    def _filtered(self, rows: DataFrame, group: Sources) -> DataFrame:
        """Sets `_passes` by SALES_FILTER."""
        condition = self.request.rules.filter
        if not condition:
            return rows
        for number in self.unfiltered.keys() & group.keys():
            is_spared = (
                F.col("order_date")
                .cast("string")
                .isin("", *self.unfiltered[number])
            )
            fault = F.when(
                (F.col("_source") == number) & is_spared,
                fates.FILTER_FAILED,
            )
            rows = rows.withColumn("_fault", F.coalesce("_fault", fault))
        layout = _layout_of(group)
        by_place = self._columns_for_filter(layout)
        try:
            condition = with_numbered_names(
                condition,
                layout.header,
                among=by_place,
            )
            scope = self._scope_of_filter(layout, by_place)
            visible = _seeing(rows.drop("_passes"), scope)
            filtered = visible.select(
                "_row.*",
                _if_well_formed(condition).alias("_passes"),
            )
            if filtered.schema["_passes"].dataType.typeName() == "boolean":
                return filtered
            cause = "it is not a condition"
        except (AnalysisException, ValueError) as error:
            cause = _first_line(error)
        raise Refusal(f"cannot be filtered by SALES_FILTER: {cause}")

    def _columns_for_filter(self, layout: columns.Layout) -> dict[int, Column]:
        """The values of the file's columns, by their places in the header."""
        rules = self.request.rules
        others = columns.other_columns(layout, self.request)
        id_parts = (
            index
            for index in columns.id_positions(layout, rules)
            if index is not None
        )
        by_place = {index: F.col("order_id") for index in id_parts}
        for index, name in others.items():
            by_place[index] = _text(TEXT + name)
        typed_names = ["order_date", "amount"]
        if len(rules.amount_columns) > 1:
            typed_names = ["order_date", "_first_factor", "_second_factor"]
        for index, name in zip(
            columns.typed_positions(layout, rules),
            typed_names,
            strict=True,
        ):
            by_place[index] = F.col(name)
        return by_place

    def _scope_of_filter(
        self,
        layout: columns.Layout,
        by_place: Mapping[int, Column],
    ) -> dict[str, Column]:
        """The file's columns, under either name, and ours.

        A later name hides an earlier one.
        """
        others = columns.other_columns(layout, self.request)
        numbered = numbered_names(layout.header)
        scope = {
            numbered[index]: by_place[index]
            for index in numbered.keys() & by_place.keys()
        }
        for spelling in (snake_case, str.lower):
            for index, values in by_place.items():
                if key(layout.header[index]):
                    scope[spelling(layout.header[index])] = values
        for index, name in others.items():
            scope[name] = by_place[index]
        for name in ("order_date", "amount", "order_id"):
            scope[name] = F.col(name)
        scope["source_file"] = F.col("_file")
        scope["batch_date"] = F.coalesce(
            F.col("_file_day").cast("date"),
            F.col("order_date"),
        )
        return scope

    def _blame(self, group: Sources) -> Iterator[tuple[int, str | None]]:
        """Each file on which the SQL raises, and why.

        None if only a few dates are set aside.
        """
        searched = list(
            islice(failing(list(group), partial(self._try, group)), _MAX_FILES),
        )
        # Past that many, the rest are not worth the search, and are refused too.
        unsearched = []
        if len(searched) == _MAX_FILES:
            last, last_error = searched[-1]
            unsearched = [
                (number, last_error) for number in group if number > last
            ]

        for number, error in searched + unsearched:
            cause = f"failed: {summary(error).split()[-1]}."
            without_filter = partial(self._try, group, filters=False)
            fails_without_filter = not unsearched and any(
                failing([number], without_filter),
            )
            has_many_days = not group[number].file.day
            may_spare_dates = (
                has_many_days
                and not unsearched
                and number not in self.unfiltered
            )
            if not self.request.rules.filter or fails_without_filter:
                yield number, f"has a row on which SALES_DERIVED {cause}"
            elif may_spare_dates and self._spare_dates(number, group[number]):
                yield number, None
            else:
                yield (
                    number,
                    f"has a row on which SALES_FILTER {cause} {FILTER_ADVICE}",
                )

    def _try(
        self,
        group: Sources,
        numbers: Sequence[int],
        *,
        filters: bool = True,
    ) -> None:
        """Runs the user's SQL on these files, so that it raises if it is going to."""
        some = {number: group[number] for number in numbers}
        rows = self._typed(some)
        if filters:
            rows = self._filtered(rows, some)
        rows.select(F.max("_passes")).collect()

    def _spare_dates(self, number: int, source: Source) -> bool:
        """Finds the dates on which the filter raises, and gives whether they are only a few."""
        rows = self._typed({number: source})
        days = (
            rows.select(F.col("order_date").cast("string")).dropna().distinct()
        )
        dates = {date for (date,) in days.collect()}

        def filter_only(some: Sequence[str]) -> None:
            self.unfiltered[number] = dates.difference(some)
            self._filtered(rows, {number: source}).select(
                F.max("_passes"),
            ).collect()

        failures = islice(failing(sorted(dates), filter_only), _MAX_DATES + 1)
        self.unfiltered[number] = {date for date, _ in failures}
        return 0 < len(self.unfiltered[number]) <= _MAX_DATES


def _layout_of(group: Sources) -> columns.Layout:
    return next(iter(group.values())).layout


def _union(frames: Sequence[DataFrame]) -> DataFrame:
    rows, *others = frames
    for other in others:
        rows = rows.unionByName(other, allowMissingColumns=True)
    return rows


def _as_cell(visible: DataFrame, sql: str) -> Column:
    """An expression's value as text, which is marked TYPED if it is a number or a date."""
    kind = visible.select(F.expr(sql)).schema[0].dataType
    mark = TYPED if isinstance(kind, _TYPES) else ""
    return F.concat(F.lit(mark), _if_well_formed(sql).cast("string"))
