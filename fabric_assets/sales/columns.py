"""The columns of the two sales tables: Delta type and meaning."""

RAW, AGGREGATED, STATUS = "raw_sales", "aggregated_sales", "job_status"
AUDIT_CHECK, USUAL_CHECK = "audit", "like_recent_days"

RAW_SALES = {
    "batch_date": ("date", "The partition: the day whose input held the row."),
    "order_date": ("date", "The sale's own date, in SALES_TIMEZONE."),
    "amount": ("decimal(18,6)", "Refunds are negative."),
    "order_id": ("string", "From SALES_ORDER_ID_COLUMN, or a column of this name."),
    "source_file": ("string", "The file's path below the fixed folders of SALES_INPUT."),
}
AGGREGATED_SALES = {
    "batch_date": ("date", "The partition: the day whose input held the sales."),
    "date": ("date", "The sales' own date. Sum by this column."),
    "total_amount": ("decimal(28,6)", "The sum of the amounts."),
    "orders": ("long", "Rows, or distinct ids when SALES_ORDER_ID_COLUMN is set."),
}
