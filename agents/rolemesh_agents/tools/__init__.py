"""Tools: Python functions and MCP servers, and the rules for calling them."""
