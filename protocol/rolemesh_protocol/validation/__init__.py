"""This package checks values against JSON Schemas with `jsonschema-rs`. It fetches nothing, and bounds its time."""
