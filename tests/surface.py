"""Lists the public calls and the examples' flags, one to a line, as `released.txt` has them."""

import argparse
import importlib
import inspect
from unittest import mock

MODULES = ("", ".custom", ".plots")
EXAMPLES = "acer anakin dqn her impala mappo multihost offline pixels ppo sac"


def signatures():
    """Each public name, with its parameters, or None if it cannot be called."""
    found, seen = {}, []
    for module in (importlib.import_module(f"jaxreplay{name}") for name in MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = None
            if callable(value) and value not in seen:
                seen.append(value)
                found |= _calls(path, value)
    return found


def flags():
    """Each example's flags, with their defaults."""
    return {f"examples.{name}": _flags(name) for name in EXAMPLES.split()}


def _calls(path, value):
    # Users are handed these, and do not make them.
    opaque = value.__name__ in ("State", "Pool", "Steps")
    found = {path: None if opaque else _parameters(value)}
    for name, member in inspect.getmembers_static(value) if inspect.isclass(value) else ():
        shown = not name.startswith("_") and member is not getattr(tuple, name, object())
        if shown and value.__name__ != "State":
            found[f"{path}.{name}"] = _parameters(member) if inspect.isfunction(member) else None
    return found


def _parameters(function):
    words = []
    for x in inspect.signature(function).parameters.values():
        if x.kind == x.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        stars = {x.VAR_POSITIONAL: "*", x.VAR_KEYWORD: "**"}.get(x.kind, "")
        words.append(stars + x.name + ("" if x.default is x.empty else f"={x.default!r}"))
    return [word.replace(" ", "") for word in words]


def _flags(name):
    def stop(parser, *_):
        raise SystemExit(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_args", stop):
            importlib.import_module(f"jaxreplay.examples.{name}").main([])
    except SystemExit as exit:
        actions = exit.code._actions[1:]
    return ["*", *(f"{x.option_strings[-1]}={x.default!r}" for x in actions)]


if __name__ == "__main__":
    for name, words in (signatures() | flags()).items():
        print(name, *([] if words is None else [":", *words]))
