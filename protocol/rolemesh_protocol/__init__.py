"""What every process agrees on: messages, mesh.yaml and expressions. No I/O."""
