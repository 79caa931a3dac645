"""This package imports and calls users' functions: handlers, tools and guards."""
