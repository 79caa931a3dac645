"""mesh.yaml: its model, parser and checks."""
