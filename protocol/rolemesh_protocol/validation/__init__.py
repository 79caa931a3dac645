"""JSON Schema checks with `jsonschema-rs`. A check fetches nothing, and stops after a bounded time."""
