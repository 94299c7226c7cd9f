"""Imports of the libraries that only an extra installs."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Imports `module`, or raises an error that names the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, which comes with jaxreplay's '{extra}' extra. "
            f'In a clone of jaxreplay, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
