"""This package calls tools and delegates. Every tool call goes through `gateway.ToolGateway`."""
