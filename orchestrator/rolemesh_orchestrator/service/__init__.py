"""The process around the engine: inbox, dispatch, timers and commits."""
