"""This package reads the table in a CSV, TSV or .xlsx file."""
