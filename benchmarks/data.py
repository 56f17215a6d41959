"""Seeded input files, with their totals worked out apart from any reader."""

import zipfile
from datetime import date
from decimal import Decimal
from pathlib import Path

import duckdb
import openpyxl

Totals = dict[str, tuple[Decimal, int]]
_COPIES = {
    "gz": "format csv, compression gzip",
    "parquet": "format parquet",
    "jsonl": "format json",
    "json": "format json, array true",
}
_ENDINGS = (*_COPIES, "zip", "xlsx")
# Ways to save the same sales: the columns, and the writer's options.
FORMS = {
    "plain": ("*", {}),
    "wide": (
        ", ".join(
            [
                "*",
                *(
                    f"'v' || hash(order_id, {n}) % {10 ** (1 + n % 4)} as c{n}"
                    for n in range(33)
                ),
            ]
        ),
        {},
    ),
    **dict.fromkeys(_ENDINGS, ("*", {})),
    "european": (
        "* replace (strftime(order_date, '%d/%m/%Y 10:15') as order_date, "
        "replace(amount::text, '.', ',') || ' €' as amount)",
        {"sep": ";"},
    ),
    "multiline": (
        "* replace (if(order_id like '%007', 'Two' || chr(10) || 'lines', product) as product)",
        {},
    ),
}


def write_day(
    folder: Path, day: date, rows: int, form: str = "plain", files: int = 1
) -> Totals:
    """Seven columns and about 60 bytes a row. One product in ten needs quotes.

    There are 200,000 customers. With several `files`, their names end in a number.
    """
    sales = f"""
        select 'SO' || (10000000 + i) as order_id, date '{day}' as order_date,
            'C' || (100000 + hash(i, 1) % 200000) as customer,
            'store-' || (100 + hash(i, 2) % 200) as store,
            case when hash(i, 3) % 10 = 0 then 'Mug, no ' else 'Product ' end
                || (1000 + hash(i, 4) % 5000) as product,
            1 + hash(i, 5) % 9 as quantity,
            ((hash(i, {day.toordinal()}) % 100000)::int * 0.01)::decimal(9,2) as amount
        from range({{}}, {{}}) as numbers(i)
    """.format
    folder.mkdir(parents=True, exist_ok=True)
    columns, options = FORMS[form]
    ending = form if form in _ENDINGS else "csv"
    for n in range(files):
        if not (
            path := folder / f"{day}{f'_{n:03}' if files > 1 else ''}.{ending}"
        ).exists():
            part = sales(rows * n // files, rows * (n + 1) // files)
            draft = path.with_suffix(".part")
            found = duckdb.sql(f"select {columns} from ({part})")
            if form in _COPIES:
                duckdb.sql(f"copy ({part}) to '{draft}' ({_COPIES[form]})")
            elif form == "zip":
                found.write_csv(str(member := folder / "member.csv"))
                with zipfile.ZipFile(
                    draft, "w", zipfile.ZIP_DEFLATED
                ) as archive:
                    archive.write(member, member.name)
                member.unlink()
            elif form == "xlsx":
                sheet = (
                    book := openpyxl.Workbook(write_only=True)
                ).create_sheet()
                for row in [found.columns, *found.fetchall()]:
                    sheet.append(row)
                book.save(draft)
            else:
                found.write_csv(str(draft), **options)
            draft.rename(path)
    [(total,)] = duckdb.sql(
        f"select sum(amount) from ({sales(0, rows)})"
    ).fetchall()
    return {str(day): (total, rows)}
