"""Each module here defines commands of `rolemesh`. A command's docstring is its help text."""
