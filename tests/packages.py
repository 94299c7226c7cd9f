"""Lets a test module load without a package that only some of its tests need."""

import importlib
import importlib.util


def is_missing_package(error):
    """Whether `error` says that a whole package is not installed, as opposed to one that broke."""
    return (
        isinstance(error, ModuleNotFoundError)
        and bool(error.name)
        and importlib.util.find_spec(error.name.partition(".")[0]) is None
    )


def optional(module, name=None):
    """Imports `module`, or `name` from it. If it is missing, the error waits for the first call.

    `conftest.py` turns that error into a skip of the test that made the call.
    """
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not is_missing_package(error):
            raise
        return _Missing(error.name)
    return found if name is None else getattr(found, name)


class _Missing:
    """Stands for a missing package and for everything in it, base classes included."""

    def __init__(self, package):
        self._package = package

    def __getattr__(self, name):
        if name.startswith(("_", "pytest")):  # pytest asks every global whether it is a fixture.
            raise AttributeError(name)
        return self

    def __call__(self, *args, **kwargs):
        raise ModuleNotFoundError(f"No module named '{self._package}'", name=self._package)

    def __mro_entries__(self, bases):
        return (type("Missing", (), {"__new__": self}),)
