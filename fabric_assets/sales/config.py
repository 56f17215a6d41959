"""What a feed is, and what one run of it can change."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import dagster as dg
from pydantic import AfterValidator, Field, model_validator

from fabric_assets.config import NameList, Timing, setting
from fabric_assets.engines.runner import Compute
from fabric_assets.lakehouse.patterns import Pattern
from fabric_assets.sales.job.contract import Rules
from fabric_assets.sales.job.names import SALE_COLUMNS, key, snake_case
from fabric_assets.sales.job.values.date_forms import format_rule
from fabric_assets.steps.dataset import RunConfig

# What SALES_ALLOW can waive. Forcing a run waives the first group for that run.
FORCEABLE = (
    *("shrinking", "lost_files", "repeated_rows"),
    *("total_rows", "shared_order_ids", "all_rows_removed", "unsigned_amounts"),
    "partial_replies",
)
GUARDS = (*FORCEABLE, "mixed_cuts")
# The settings that can change a published day's rows, and those that only decide if it
# passes.
_SHAPING = (
    *(
        "input",
        "file_day_offset",
        "timezone",
        "date_column",
        "amount_column",
        "quantity_column",
    ),
    *(
        "price_column",
        "order_id_column",
        "currency_column",
        "currencies",
        "amount_per",
        "derived",
    ),
    *(
        "filter",
        "keep_columns",
        "columns",
        "date_format",
        "decimal_mark",
        "encoding",
        "sheet",
    ),
)
_JUDGING = (
    "max_rejected",
    "max_off_day",
    "min_files",
    "missing_day",
    "allow",
    "group_by",
)
_NOT_GROUPS = {
    *(
        "batch_date",
        "date",
        "currency",
        "total_amount",
        "refunds",
        "units",
        "orders",
    ),
    *("order_date", "amount", *SALE_COLUMNS),
}


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(
            f"'{name}' is no encoding; use one such as cp1252",
        ) from None
    return name


def _currency_codes(names: list[str] | None) -> list[str] | None:
    codes = names and [name.upper() for name in names]
    if wrong := [
        code for code in codes or () if not re.fullmatch("[A-Z]{3}", code)
    ]:
        raise ValueError(
            f"'{wrong[0]}' is no currency code; use codes such as EUR,GBP",
        )
    return codes


def _readable_by(parse: Callable[[str], object]) -> AfterValidator:
    def check(text: str | None) -> str | None:
        if text:
            parse(text)
        return text

    return AfterValidator(check)


def _known_guards(names: list[str] | None) -> list[str] | None:
    if unknown := sorted(set(names or ()) - set(GUARDS)):
        raise ValueError(f"'{unknown[0]}' is no guard; use {', '.join(GUARDS)}")
    return names


class FeedConfig(Timing, frozen=True):
    """What a feed is: its input, and how that is read and judged."""

    input: Annotated[str | None, _readable_by(Pattern)] = setting(
        None,
        "Path or pattern of the exports, such as Files/sales/{date}.csv.",
    )
    file_day_offset: int = setting(
        0,
        "1 when a file is named for the morning after its sales.",
        ge=-31,
        le=31,
    )
    min_files: int = setting(
        1,
        "Daily files needed before a day counts as arrived.",
        ge=1,
    )
    missing_day: Literal["fail", "empty"] = setting(
        "fail",
        "`empty` for shops that send nothing on closed days.",
    )
    max_rejected: float = setting(
        0,
        "The fraction of a day's rows that may be rejected.",
        ge=0,
        le=1,
    )
    max_off_day: float = setting(
        0.1,
        "The fraction of a daily input's rows that may have another date.",
        ge=0,
        le=1,
    )
    allow: Annotated[NameList, AfterValidator(_known_guards)] = setting(
        None,
        "The guards to waive.",
    )
    date_column: str = setting("order_date", "The column with a sale's date.")
    amount_column: str = setting("amount", "The column with a sale's amount.")
    quantity_column: str | None = setting(
        None,
        "Times price_column, this is the amount.",
    )
    price_column: str | None = setting(
        None,
        "Times quantity_column, this is the amount.",
    )
    order_id_column: NameList = setting(
        None,
        "The columns that name an order, to count orders.",
    )
    amount_per: Literal["order", "line"] | None = setting(
        None,
        "Whether the amount is an order's or its line's.",
    )
    currency_column: str | None = setting(
        None,
        "The column with the currency, or `none` if amounts are converted.",
    )
    currencies: Annotated[NameList, AfterValidator(_currency_codes)] = setting(
        None,
        "The currencies that may mix, with a row for each in every total.",
    )
    derived: dict[str, str] = setting({}, "New columns, as Spark SQL by name.")
    filter: str | None = setting(
        None,
        "Spark SQL condition for what counts as a sale.",
    )
    group_by: NameList = setting(
        None,
        "Columns for sales_breakdown. Without them there is none.",
    )
    keep_columns: NameList = setting(
        None,
        "The other columns that reach raw_sales.",
    )
    columns: NameList = setting(
        None,
        "The columns' names, for files with no header.",
    )
    date_format: Annotated[str | None, _readable_by(format_rule)] = setting(
        None,
        "The dates' strftime pattern.",
    )
    decimal_mark: Literal[".", ","] | None = setting(
        None,
        "The amounts' decimal mark.",
    )
    encoding: Annotated[str, AfterValidator(_known_encoding)] = setting(
        "utf-8",
        "The files' encoding, such as cp1252.",
    )
    sheet: str | None = setting(
        None,
        "A workbook's sheet. By default the one with the columns.",
    )
    unusual_factor: float = setting(
        3,
        "How far from the usual a day must be to get a warning.",
        gt=1,
    )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        self.require_together("SALES_", "quantity_column", "price_column")
        if self.price_column and self.amount_column != "amount":
            raise ValueError(
                "Set SALES_AMOUNT_COLUMN or SALES_PRICE_COLUMN, not both",
            )
        taken = {
            *_NOT_GROUPS,
            "",
            *map(snake_case, (self.date_column, self.amount_column)),
        }
        if clashes := [name for name in self.groups if name in taken]:
            raise ValueError(
                f"SALES_GROUP_BY: '{clashes[0]}' is one of the table's own columns. To"
                " group by a file's column of that name, give it another with"
                " SALES_DERIVED",
            )
        if self.amount_per == "order" and not self.order_id_column:
            raise ValueError(
                "SALES_AMOUNT_PER=order needs SALES_ORDER_ID_COLUMN",
            )
        if self.amount_per == "order" and self.price_column:
            raise ValueError(
                "SALES_AMOUNT_PER=order needs the order's total in SALES_AMOUNT_COLUMN,"
                " not a line's quantity and price",
            )
        return self

    @property
    def groups(self) -> list[str]:
        """The columns of SALES_GROUP_BY, as raw_sales and sales_breakdown name them."""
        ids = list(map(key, self.order_id_column or ()))
        names = self.group_by or ()
        return list(
            dict.fromkeys(
                "order_id" if [key(n)] == ids else snake_case(n) for n in names
            ),
        )

    def meaning(self, *, of_rows_only: bool = False) -> dict[str, Any]:
        """The settings that decide what becomes of a day, where they are not at their default.

        Attempts store this, and ledgers its hash, so its keys cannot change.
        """
        names = {*_SHAPING, *(() if of_rows_only else _JUDGING)}
        changed = self.model_dump(
            mode="json",
            include=names,
            exclude_defaults=True,
        )
        # Even UTC, once it is chosen, lets more input pass.
        if "timezone" in self.model_fields_set and not of_rows_only:
            changed["timezone"] = self.timezone
        return {
            f"SALES_{name.upper()}": value
            for name, value in sorted(changed.items())
        }

    def rules(
        self,
        max_rejected: float | None = None,
        *,
        force: bool = False,
    ) -> Rules:
        factors = [
            name for name in (self.quantity_column, self.price_column) if name
        ]
        return Rules(
            date_column=self.date_column,
            amount_columns=factors or [self.amount_column],
            order_id_columns=self.order_id_column or [],
            currencies=self.currencies or [],
            allow=sorted({*(self.allow or ()), *(FORCEABLE if force else ())}),
            currency_column=self.currency_column,
            filter=self.filter,
            keep_columns=self.keep_columns,
            columns=self.columns,
            date_format=self.date_format,
            decimal_mark=self.decimal_mark,
            encoding=self.encoding,
            sheet=self.sheet,
            timezone=self.timezone
            if "timezone" in self.model_fields_set
            else None,
            amount_per=self.amount_per,
            derived=self.derived,
            group_by=self.groups,
            max_rejected=self.max_rejected
            if max_rejected is None
            else max_rejected,
            max_off_day=self.max_off_day,
        )


class SalesConfig(RunConfig):
    force: bool = Field(
        default=False,
        description=(
            "Publish a day that shrinks, loses a file, or may count sales twice."
        ),
    )
    max_rejected: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="The fraction of a day's rows that may be rejected.",
    )
    skip_unchanged: bool = Field(
        default=False,
        description="Start no Spark for days that are published from unchanged input.",
    )


class TrialConfig(dg.Config):
    sample: float = Field(
        default=0.01,
        gt=0,
        le=1,
        description="The fraction of the rows to read: 0.5 is half.",
    )
    compute: Compute = Compute()
