"""This package serves the HTTP API and the web console. Both use only the client's public methods."""
