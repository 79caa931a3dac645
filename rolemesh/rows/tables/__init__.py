"""Reads the table in a CSV, TSV or .xlsx file."""
