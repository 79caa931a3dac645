"""This package reads and writes Redis, which is the source of truth for runs, leases and limits.

keys.py lists every key. `leader`, `worker`, `client` and `archive` each hold the operations of one kind of caller,
and their atomic scripts are in the folders of the same names in lua/.
"""
