"""This package is the web console. The server renders its pages, and a little JavaScript keeps them up to date."""
