"""This module converts NumPy's values to Python's own, without importing NumPy, which is slow to load."""

import sys
from typing import Any

SCALARS = frozenset((str, int, float, bool, type(None)))


def is_numpy(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.generic | numpy.ndarray)


def from_numpy(value: Any) -> Any:
    """Convert a NumPy value. Raises ValueError for any other value, and for one that Python has no type for."""
    if not is_numpy(value):
        raise ValueError(f"it holds a {type(value).__name__}. Convert it, or declare it in the return type")
    if value.dtype.kind in "mM" or (value.dtype.kind == "f" and value.dtype.itemsize > 8):
        # Python has no nanoseconds and no long floats: NumPy would give a bare integer, or round.
        raise ValueError(f"it holds NumPy's {value.dtype}. Convert it, such as with `.astype(str)`")
    return value.tolist()


def without_numpy(value: Any) -> Any:
    """The value, with Python's values for NumPy's in its lists and dictionaries."""
    if type(value) in SCALARS or "numpy" not in sys.modules:
        return value
    if isinstance(value, dict):
        if SCALARS.issuperset(map(type, value)) and SCALARS.issuperset(map(type, value.values())):
            return value
        return {without_numpy(key): without_numpy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return value if SCALARS.issuperset(map(type, value)) else type(value)(map(without_numpy, value))
    return from_numpy(value) if is_numpy(value) else value
