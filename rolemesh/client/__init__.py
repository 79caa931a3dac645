"""The client submits, follows and changes runs. The command line, the HTTP API and the console are built on it."""
