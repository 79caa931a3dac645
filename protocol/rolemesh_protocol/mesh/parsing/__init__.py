"""This package turns the text of mesh.yaml into a checked mesh. Start reading at `parser`."""
