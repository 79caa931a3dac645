"""The benchmarks measure Rolemesh on real processes. Run each from the repository root: `python -m benchmarks.NAME`."""
