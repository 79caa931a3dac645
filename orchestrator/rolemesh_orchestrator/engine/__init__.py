"""The engine: a run and an event go in, changes and commands come out. No clock or I/O."""
