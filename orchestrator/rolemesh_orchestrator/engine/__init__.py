"""The engine takes a run and an event, and gives back changes and commands. It has no clock and does no I/O."""
