"""This module makes `python -m rolemesh` run the `rolemesh` command."""

from rolemesh.cli.app import main

main()
