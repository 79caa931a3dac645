"""The web console: pages drawn on the server, which a little JavaScript keeps up to date."""
