"""This package reads mesh.yaml: `model` gives its shape, `parsing` reads the text, and `checks` finds mistakes."""
