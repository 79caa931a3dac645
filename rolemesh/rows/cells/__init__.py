"""This package converts one cell of an input file to the type that the schema gives its column."""
