"""Attempt records, and the job_status table that is made of them."""
