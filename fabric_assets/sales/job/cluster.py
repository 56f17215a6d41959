"""Runs plain Python on Spark's executors, with only what Spark and Spark Connect have in common."""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_schema

ItemT = TypeVar("ItemT")
AnswerT = TypeVar("AnswerT")
Batches = Iterable[pa.RecordBatch]
_ANSWER = pa.schema({"a": pa.binary()})
# On Apache Spark, so that no core waits long for the last task.
_TASKS_FOR_EACH_CORE = 8


def _pickled(answer: object) -> pa.Table:
    return pa.table([[pickle.dumps(answer)]], schema=_ANSWER)


def _tables(batches: Batches) -> Iterator[pa.Table]:
    """The batches that have rows, with the types that we gave, whichever the engine prefers."""
    for batch in filter(len, batches):
        schema = pa.schema(
            (field.name, _plain_type(field.type)) for field in batch.schema
        )
        yield pa.Table.from_batches([batch]).cast(schema)


def _plain_type(kind: pa.DataType) -> pa.DataType:
    if "string" in str(kind):  # such as large_string, or string_view
        return pa.string()
    if "timestamp" in str(kind):
        return pa.timestamp("us", "UTC")
    return kind


@dataclass(frozen=True)
class Cluster:
    spark: SparkSession

    @property
    def _is_embedded(self) -> bool:
        """Whether this is Sail, which runs its tasks as threads of this process."""
        return not hasattr(self.spark, "sparkContext")

    @property
    def cores(self) -> int:
        if self._is_embedded:
            return os.cpu_count() or 1
        return self.spark.sparkContext.defaultParallelism

    def rows(
        self,
        work: Callable[[ItemT], Iterable[pa.Table]],
        items: Sequence[ItemT],
        schema: pa.Schema,
    ) -> DataFrame:
        """A DataFrame of the rows that `work` makes of each item, on the executors."""

        def run(numbers: pa.Table) -> Iterator[pa.Table]:
            for number in numbers.column(0).to_pylist():
                yield from work(items[number])

        # Sail would start all tasks at once, each with its own memory.
        tasks_for_each_core = 1 if self._is_embedded else _TASKS_FOR_EACH_CORE
        tasks = min(len(items), self.cores * tasks_for_each_core)
        numbers = self.spark.range(0, len(items), numPartitions=max(tasks, 1))
        return transformed(numbers, run, schema)

    def spread(
        self,
        work: Callable[[ItemT], AnswerT],
        items: Sequence[ItemT],
    ) -> list[AnswerT]:
        """Like `map`, on all executors.

        Example:
            cluster.spread(len, ["a", "bc"]) == [1, 2]
        """
        # That spares a small day the start of Spark's workers.
        if len(items) < 2:
            return list(map(work, items))

        def numbered_answer(number: int) -> list[pa.Table]:
            return [_pickled((number, work(items[number])))]

        numbers = range(len(items))
        rows = self.rows(numbered_answer, numbers, _ANSWER).collect()
        answers = dict(pickle.loads(row[0]) for row in rows)
        return [answers[number] for number in numbers]


def transformed(
    rows: DataFrame,
    work: Callable[[pa.Table], Iterable[pa.Table]],
    schema: pa.Schema,
) -> DataFrame:
    """The rows that `work` makes of each batch of `rows`, on the executors."""

    def run(batches: Batches) -> Batches:
        for table in _tables(batches):
            for made in work(table):
                yield from filter(len, made.select(schema.names).to_batches())

    return rows.mapInArrow(run, from_arrow_schema(schema))


def consumed(
    rows: DataFrame,
    work: Callable[[Iterator[pa.Table]], AnswerT],
) -> list[AnswerT]:
    """Calls `work` on each partition's rows, on the executors, and gives the answers."""

    def run(batches: Batches) -> Batches:
        answer = work(_tables(batches))
        yield from _pickled(answer).to_batches()

    answers = rows.mapInArrow(run, "a binary").collect()
    return [pickle.loads(row[0]) for row in answers]
