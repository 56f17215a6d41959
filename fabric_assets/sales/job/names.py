"""Column names: how they are matched, and what they are called in raw_sales."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import count
from typing import TypeVar

ItemT = TypeVar("ItemT")
KeyT = TypeVar("KeyT")
OWN_COLUMNS = ("batch_date", "order_date", "amount", "order_id", "source_file")
SALE_COLUMNS = (
    "sale_time",
    "sale_units",
    "sale_currency",
)  # ours too; a table may rename them
# In Spark SQL: a text, which names nothing, a quoted name, or a word that is no
# function.
_SQL_WORD = re.compile(r"""'[^']*'|"[^"]*"|`([^`]+)`|(\w+)(?![\w(])""")


@lru_cache(10_000)
def key(name: str) -> str:
    """The form in which names are compared: no case, spaces or underscores."""
    return re.sub(
        r"[\s_\ufeff]",
        "",
        unicodedata.normalize("NFKC", name).casefold(),
    )


def positions(header: Sequence[str], name: str) -> list[int]:
    """Where the columns are that a setting's name means.

    Case does not count, unless it tells two columns apart. Of several with one name,
    `net_1` is the first and `net_2` the second.

    Example:
        positions(["Net", "Tax", "Net"], "net_2") == [2]
    """
    alike = [
        index for index, column in enumerate(header) if key(column) == key(name)
    ]
    if alike:
        return [
            index for index in alike if header[index].strip() == name
        ] or alike
    if not name[-1:].isdigit():
        return []
    numbered = numbered_names(header)
    return [
        index
        for index, own_name in numbered.items()
        if own_name == snake_case(name)
    ]


def numbered_names(header: Sequence[str]) -> dict[int, str]:
    """A name such as `net_2` for each column that shares its name with another."""
    by_name = grouped(range(len(header)), lambda index: key(header[index]))
    return {
        index: f"{snake_case(header[index])}_{number}"
        for name, indexes in by_name.items()
        if name and len(indexes) > 1
        for number, index in enumerate(indexes, 1)
    }


@lru_cache(10_000)
def snake_case(name: str) -> str:
    """A column's name as raw_sales has it.

    Example:
        snake_case("Preço Unitário") == "preco_unitario"
    """
    unaccented = re.sub(
        "[\u0300-\u036f]",
        "",
        unicodedata.normalize("NFKD", name),
    )
    words = re.sub(
        r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})",
        "_",
        unaccented,
    )
    return re.sub(
        r"[\W_]+",
        "_",
        unicodedata.normalize("NFC", words).lower(),
    ).strip("_")


def words_in(sql: str) -> list[str]:
    """The keys of all that could name a column in a Spark SQL expression."""
    words = _SQL_WORD.findall(sql)
    return [key(quoted or bare) for quoted, bare in words if quoted or bare]


def with_numbered_names(
    sql: str,
    header: Sequence[str],
    among: Collection[int],
) -> str:
    """Rewrites an expression so that it means one of two columns of the same name.

    Spark ignores case, so an exact name becomes a numbered one. Only the columns
    `among` count. Raises ValueError for a name that fits two of them.

    Example:
        With the header `Net`, `NET`, the expression `NET > 0` becomes `net_2 > 0`.
    """
    numbered = numbered_names(header)

    def rewritten(word: re.Match[str]) -> str:
        name = word[1] or word[2] or ""
        alike = [index for index in numbered if key(header[index]) == key(name)]
        alike = [index for index in alike if index in among]
        if len(alike) < 2:
            return word[0]
        exact = [index for index in alike if header[index] == name]
        if len(exact) != 1:
            choices = " or ".join(numbered[index] for index in alike)
            raise ValueError(
                f"'{shorten(name)}' fits several columns. Write {choices}.",
            )
        return f"`{numbered[exact[0]]}`"

    return _SQL_WORD.sub(rewritten, sql)


def named_in(sql: str, header: Sequence[str]) -> list[int]:
    """The columns that an expression names, by their own, snake_case or numbered names."""
    words = set(words_in(sql))
    numbered = numbered_names(header)
    return [
        index
        for index, name in enumerate(header)
        if words
        & {key(name), key(snake_case(name)), key(numbered.get(index, name))}
    ]


def group_sources(group: str, columns: Iterable[str]) -> list[str]:
    """The columns of raw_sales that hold a group's values.

    Files may spell its name differently.
    """
    return [name for name in columns if key(name) == key(group)]


def table_names(
    header: Sequence[str],
    used: set[int],
    own_names: Mapping[str, str],
    reserved: Iterable[str],
) -> dict[int, str]:
    """A distinct name for each column that is not in `used`; a repeat or clash gets a number."""
    taken = {
        *OWN_COLUMNS,
        *reserved,
        *(own_names.get(name, name) for name in SALE_COLUMNS),
    }
    names = {}
    for index in sorted(set(range(len(header))) - used):
        stem = snake_case(header[index]) or f"column_{index + 1}"
        candidates = (
            f"{stem}_{repeat}" if repeat > 1 else stem for repeat in count(1)
        )
        names[index] = next(name for name in candidates if name not in taken)
        taken.add(names[index])
    return names


def shorten(text: str, limit: int = 60) -> str:
    """Text from a file, made fit for one line of a message."""
    cut = text if len(text) <= limit else text[:limit] + "..."
    return "".join(
        char if char.isprintable() else repr(char)[1:-1] for char in cut
    )


def printable(file_name: str) -> str:
    """A file's name, made fit for a message."""
    return shorten(file_name, 300)


def listed(names: Sequence[str]) -> str:
    """Names from a file, quoted for a message."""
    limit = 60 if len(names) < 100 else 25
    return ", ".join(f"'{shorten(name, limit)}'" for name in names) or "nothing"


def names_a_product(column: str) -> bool:
    """Whether a column is a product's, whose values may look like ids or currency codes."""
    words = "sku|barcode|produ|prodot|arti[ck]|item(?!s?_?total)"
    words += "|(^|_)(plan|ean|upc|isbn|asin|material|model|ticker)(_|$)"
    return bool(re.search(words, snake_case(column)))


def names_an_id(column: str) -> bool:
    """Whether a column's snake_case name is like that of an order's number."""
    words = (
        "order|invoice|receipt|transaction|ticket|pedido|beleg|bon|fa[ck]?tur"
    )
    return bool(
        re.search(f"{words}|(^|_)(id|no|nr|num|number|ref)($|_)", column),
    )


def grouped(
    items: Iterable[ItemT],
    by: Callable[[ItemT], KeyT],
) -> defaultdict[KeyT, list[ItemT]]:
    """The items in lists, by their keys."""
    groups = defaultdict(list)
    for item in items:
        groups[by(item)].append(item)
    return groups
