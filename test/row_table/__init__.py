"""Runs each row of the op table. passes/test_row_table.py holds the tests."""
