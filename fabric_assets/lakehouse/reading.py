"""Reads Parquet files with Polars, and tells a damaged file from a store that is out of reach."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import polars as pl

from fabric_assets.errors import AccessError, TransientError
from fabric_assets.lakehouse.files import Lakehouse, polars_access

READ_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)


def raise_if_unreachable(error: BaseException) -> None:
    """Raises our own error if Polars failed for an outage or a refusal.

    Neither says anything about the data, so neither may become a failed check.
    """
    text = str(error)
    if not isinstance(error, READ_ERRORS) or isinstance(
        error,
        FileNotFoundError,
    ):
        return
    if isinstance(error, PermissionError) or re.search(
        "401 Unauthorized|403 Forbidden",
        text,
    ):
        raise AccessError(
            "No access to the files to audit. Check this identity's role.",
        ) from error
    if re.search("object.store error", text, re.IGNORECASE):
        cause = text.partition("\n")[0]
        raise TransientError(
            f"Could not reach the files to audit: {cause}",
        ) from error


class Unreadable(Exception):
    """A file is damaged or gone."""


@contextmanager
def reading() -> Iterator[None]:
    """Raises Unreadable for a fault of the files, and our own errors for one of the store."""
    try:
        yield
    except READ_ERRORS as error:
        raise_if_unreachable(error)
        raise Unreadable(str(error).partition("\n")[0]) from error


def scan_files(
    lakehouse: Lakehouse,
    addresses: Sequence[str],
    schema: Mapping[str, pl.DataType],
) -> pl.LazyFrame:
    """The columns of `schema`, null where a file lacks one, and each row's address as `_path`."""
    if not addresses:
        return pl.LazyFrame(schema={**schema, "_path": pl.String()})
    return pl.scan_parquet(
        list(addresses),
        schema=dict(schema),
        glob=False,
        hive_partitioning=False,
        include_file_paths="_path",
        extra_columns="ignore",
        missing_columns="insert",
        # Spark's OPTIMIZE may store times as INT96.
        cast_options=pl.ScanCastOptions(
            datetime_cast=["nanosecond-downcast", "convert-timezone"],
        ),
        **polars_access(lakehouse.options()),
    )
