"""This package calls models. Every call goes through `gateway.ModelGateway`."""
