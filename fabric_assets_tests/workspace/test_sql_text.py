"""Finding the names in Spark SQL."""

import pytest

from fabric_assets.notebook_source import sql


@pytest.mark.parametrize(
    ("statement", "tables"),
    [
        ("select t.id from gold.t, (b join `c d` on x) where a in (select 1 from e)", "gold.t|b|`c d`|e"),
        ("select extract(year from a.day), trim(both from b.c), x is distinct from y.z from t", "t"),
        ("select 'from x', r'\\' from /* from y */ a.b.c -- from z", "a.b.c"),
        ("select * from a lateral view explode(x) e as p, q order by r, s", "a"),
        ("select * from range(3), t join u using (id)", "t|u"),
        ("with c as (select 1) insert into table a.b (x, y) select * from c", "a.b|c"),
        ("insert overwrite a.b partition (d = 1) table s", "a.b|s"),
        ("insert into a.b(x) values (1), (2)", "a.b"),
        ("merge into a.t x using a.s y on c when matched then update set u = 1, v = 2", "a.t|a.s"),
        ("update a.t set x = 1, y = 2", "a.t"),
        ("delete from a.t where x", "a.t"),
        ("create or replace table a.t shallow clone b.s", "a.t|b.s"),
        ("create table if not exists a.t like b.s", "a.t|b.s"),
        ("alter table a.t rename to a.u", "a.t|a.u"),
        ("drop table history", "history"),
        ("describe history a.t limit 1", "a.t"),
        ("describe detail 'Tables/t'", "'Tables/t'"),
        ("restore table a.t to version as of 1", "a.t"),
        ("select * from table_changes('a.t', 1)", "'a.t'"),
        ("select * from order", "order"),
    ],
)  # fmt: skip
def test_tables_are_found_where_a_statement_has_them(statement, tables):
    roles = sql.roles_of(sql.tokens_of(statement))
    assert [
        token.written for token, role in roles if role == "table"
    ] == tables.split("|")


def test_statements_end_at_semicolons_outside_quotes_and_comments():
    cell = "select ';' -- a; b\n; /* ; */ select `;`;"
    assert [text for _, text in sql.split_statements(cell)] == [
        "select ';'",
        "select `;`",
    ]


@pytest.mark.parametrize("text", ["it's", "a\\", "\\'"])
def test_text_stays_text_in_a_literal(text):
    [token] = sql.tokens_of(sql.literal(text))
    assert sql.text_of(token.written) == text
