"""Write, audit, publish: the guarantees that every dataset gets.

Start at `pipeline`.
"""
