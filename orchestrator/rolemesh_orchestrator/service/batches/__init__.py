"""This package builds one batch: it schedules jobs fairly, calls the engine and executes the engine's commands."""
