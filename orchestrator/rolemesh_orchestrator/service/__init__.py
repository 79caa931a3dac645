"""The service is the process around the engine: it reads the inbox, dispatches tasks, fires timers and commits."""
