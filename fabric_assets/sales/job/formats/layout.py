"""Which of a file's columns is what, and what each is called."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fabric_assets.sales.job import names as naming
from fabric_assets.sales.job.contract import Refusal, Request, Rules
from fabric_assets.sales.job.names import key, listed, named_in, positions

DELIMITERS = {",": "comma", ";": "semicolon", "\t": "tab", "|": "pipe"}
ANY_DELIMITER = f"[{''.join(DELIMITERS)}]"
MAX_COLUMNS = 1000


@dataclass(frozen=True)
class Layout:
    """Where each column is.

    Attributes:
        header: The file's columns, then those that its folders give, then the derived
            ones.
        dates_at: The file's own columns that are the date, or from which it is derived.
        amounts_at: The same for the amount.
    """

    header: tuple[str, ...]
    file_header: tuple[str, ...] = ()
    folder_columns: tuple[str, ...] = ()
    dates_at: tuple[int, ...] = ()
    amounts_at: tuple[int, ...] = ()


def is_derived(name: str, rules: Rules) -> bool:
    """Whether SALES_DERIVED makes a column of this name."""
    return bool(positions(list(rules.derived), name))


def columns_of(
    file_header: Sequence[str],
    folders: Collection[str],
    rules: Rules,
) -> Layout:
    """Gives the layout of a file with this header.

    A derived column hides one of its name.
    """
    names = tuple(name.strip() for name in file_header)
    from_folders = tuple(name for name in folders if not positions(names, name))
    header = [
        f"{name} as written" if is_derived(name, rules) else name
        for name in (*names, *from_folders)
    ]
    amounts_at: list[int] = []
    for name in rules.amount_columns:
        amounts_at += _made_from(name, names, rules)
    return Layout(
        header=(*header, *rules.derived),
        file_header=names,
        folder_columns=from_folders,
        dates_at=tuple(_made_from(rules.date_column, names, rules)),
        amounts_at=tuple(amounts_at),
    )


def _made_from(
    name: str,
    file_header: Sequence[str],
    rules: Rules,
) -> list[int]:
    """The file's column of this name, or the ones that its derived column uses."""
    for derived, sql in rules.derived.items():
        if key(derived) == key(name):
            return named_in(sql, file_header)
    return positions(file_header, name)[:1]


def required_columns(
    rules: Rules,
    folders: Collection[str],
) -> list[tuple[str, str]]:
    """The columns that a file must have, each after the setting that names it.

    Example:
        [("SALES_DATE_COLUMN", "order_date"), ("SALES_AMOUNT_COLUMN", "amount")]
    """
    required = [("SALES_DATE_COLUMN", rules.date_column)]
    amount_settings = ["SALES_AMOUNT_COLUMN"]
    if len(rules.amount_columns) > 1:
        amount_settings = ["SALES_QUANTITY_COLUMN", "SALES_PRICE_COLUMN"]
    required += zip(amount_settings, rules.amount_columns, strict=True)
    for name in rules.order_id_columns:
        if key(name) != key("source_file"):
            required.append(("SALES_ORDER_ID_COLUMN", name))
    if rules.currency_column and key(rules.currency_column) != "none":
        required.append(("SALES_CURRENCY_COLUMN", rules.currency_column))

    given_elsewhere = [*folders, *rules.derived]
    return [
        (setting, name)
        for setting, name in required
        if not positions(given_elsewhere, name)
    ]


def check_header(
    header: Sequence[str],
    folders: Collection[str],
    rules: Rules,
    *,
    may_be_data: bool = False,
) -> None:
    """Refuses a header that lacks a column. One that `may_be_data` is never quoted."""
    if len(header) > MAX_COLUMNS:
        raise Refusal(
            f"has {len(header):,} columns; the limit is {MAX_COLUMNS:,}.",
        )
    missing = [
        (setting, name)
        for setting, name in required_columns(rules, folders)
        if not positions(header, name)
    ]
    if not missing:
        return
    names = listed([name for _, name in missing])
    settings = " and ".join(dict.fromkeys(setting for setting, _ in missing))
    if may_be_data:
        raise Refusal(
            f"has no header with {names}. Check {settings} or, for files with no"
            " header, name the columns in SALES_COLUMNS.",
        )
    raise Refusal(
        f"has no column {names}; found {listed(header)}. Check {settings} or, if no one"
        " column holds it, make one with SALES_DERIVED.",
    )


def has_columns(
    header: Sequence[str],
    folders: Collection[str],
    rules: Rules,
) -> bool:
    """Whether this row may be the header.

    If all columns are derived, it has one that they use.
    """
    required = [name for _, name in required_columns(rules, folders)]
    if not required:
        return bool(named_in(" ".join(rules.derived.values()), header))
    return all(positions(header, name) for name in required)


def id_positions(layout: Layout, rules: Rules) -> list[int | None]:
    """Where each part of the order id is. None stands for the file's name."""
    if not rules.order_id_columns:
        return [*positions(layout.header, "order_id")[:1]]
    places = (positions(layout.header, name) for name in rules.order_id_columns)
    return [indexes[0] if indexes else None for indexes in places]


def typed_positions(layout: Layout, rules: Rules) -> list[int]:
    """Where the date's column is, and then those that make the amount."""
    names = (rules.date_column, *rules.amount_columns)
    return [positions(layout.header, name)[0] for name in names]


def other_columns(layout: Layout, request: Request) -> dict[int, str]:
    """The columns that are none of ours, with their names in raw_sales.

    A quantity and a price are among them, and so are the parts of an id that has
    several.
    """
    rules = request.rules
    ours = set(positions(layout.header, rules.date_column))
    if len(rules.amount_columns) == 1:
        ours.update(positions(layout.header, rules.amount_columns[0]))
    id_parts = id_positions(layout, rules)
    if len(id_parts) == 1 and id_parts[0] is not None:
        ours.add(id_parts[0])
    return naming.table_names(
        layout.header,
        ours,
        request.own_names,
        request.reserved_names,
    )


def is_kept(rules: Rules, *names: str) -> bool:
    """Whether a column with any of these names is stored in raw_sales."""
    if rules.keep_columns is None:
        return True
    kept = [*rules.keep_columns, *rules.group_by]
    return any(positions(kept, name) for name in names)


def kept_columns(layout: Layout, request: Request) -> list[str]:
    """The other columns that reach raw_sales, by their names there."""
    return [
        name
        for index, name in other_columns(layout, request).items()
        if is_kept(request.rules, name, layout.header[index])
    ]


def check_groups(layout: Layout, request: Request) -> None:
    """Refuses a file without a column of SALES_GROUP_BY, whose sales would all be one group."""
    names = [*naming.OWN_COLUMNS, *other_columns(layout, request).values()]
    for group in request.rules.group_by:
        if not positions(names, group):
            raise Refusal(f"has no column '{group}'. Check SALES_GROUP_BY.")


def filtered_columns(layout: Layout, request: Request) -> list[int]:
    """Where the columns are that SALES_FILTER names.

    `amount` stands for those that make it.
    """
    date_at, *amounts_at = typed_positions(layout, request.rules)
    places = {key(name): [index] for index, name in enumerate(layout.header)}
    for index, name in other_columns(layout, request).items():
        places[key(name)] = [index]
    places[key("order_date")] = [date_at]
    places[key("batch_date")] = [date_at]
    places["amount"] = amounts_at

    named: list[int] = []
    for word in naming.words_in(request.rules.filter or ""):
        named += places.get(word, ())
    return list(dict.fromkeys(named))
