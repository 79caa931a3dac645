"""Parses a benchmark's options, and prints its results."""

import argparse
import os
import platform
import re
import statistics
from pathlib import Path

import psutil


def options(description, **defaults):
    """Each keyword is an option, given as (default, help)."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, (default, text) in defaults.items():
        flag = "--" + name.replace("_", "-")
        if default is False:
            parser.add_argument(flag, action="store_true", help=text)
        else:
            parser.add_argument(flag, type=type(default), default=default, help=f"{text} (default: {default})")
    return parser.parse_args()


def hardware():
    info = Path("/proc/cpuinfo")
    model = info.exists() and re.search(r"model name\s*: (.+)", info.read_text())
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, Python {platform.python_version()}"
    )


def spread(values, digits=0):
    """Format the median and the range."""
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def table(rows):
    """Format rows as a Markdown table. The first row is the header."""
    header, *body = ("| " + " | ".join(map(str, row)) + " |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def conclude(title, rows, targets):
    """Print a table, whose first row is the header, and then the targets. Returns the exit status."""
    print(f"{title}\n{hardware()}\n\n{table(rows)}\n")
    return print_targets(targets)


def print_targets(targets, file=None):
    """Print {target: whether it was met}. Returns the exit status."""
    for target, met in targets.items():
        print("met:   " if met else "MISSED:", target, file=file)
    return 0 if all(targets.values()) else 1
