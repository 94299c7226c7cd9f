"""Recognising a library's env, and taking off the wrappers whose work `Rollout` does."""

import importlib
from collections.abc import Collection
from types import ModuleType
from typing import Any

from jaxreplay.validation.describing import describe

_LIBRARIES = ("brax", "mujoco_playground", "jumanji", "xminigrid")
"""Those that have a class `Wrapper`, on which all their functional wrappers are built."""
_WRITE_YOUR_OWN = (
    "To keep what it does, write a JaxEnv(reset, step) around the adapted env's two functions."
)


def import_library(where: str, module: str, package: str) -> ModuleType:
    """Imports a module of an env library, none of which comes with jaxreplay."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{where} needs {package}, but there is no module {error.name}. "
            f"Run: pip install {package}",
            name=error.name,
        ) from error


def layers(where: str, env: Any, kind: Any, maker: str) -> list[Any]:
    """The wrappers of `env` from the outside in, and last the bare env, which must be a `kind`."""
    found = [env]
    # Not `getattr`, which wrappers pass on to what they wrap.
    while inner := [x for x in map(_fields(found[-1]).get, ("env", "_env")) if hasattr(x, "step")]:
        found.append(inner[0])
    if not isinstance(found[-1], kind):
        fix = " Unpack it with *." if isinstance(env, tuple) else ""
        raise TypeError(f"{where}: env is {describe(env)}, but must come from {maker}.{fix}")
    return found


def unwrap(where: str, chain: list[Any], needless: Collection[str], trust: bool) -> Any:
    """The first of these layers that is none of the wrappers named `needless`.

    One of those further in cannot be taken off, since the wrapper around it may rely on it.
    Without `trust`, those that stay must be ones that are known not to reset the env.
    """
    while is_one_of(chain[0], needless):
        chain = chain[1:]
    for layer in chain:
        if is_one_of(layer, needless):
            outer, inner = type(chain[0]).__name__, type(layer).__name__
            raise ValueError(
                f"{where}: {inner} cannot be taken off, because {outer} is around it. Rollout "
                "batches, ends and resets envs itself, to keep each final observation. Build the "
                f"env without {inner}."
            )
    for layer in chain[:-1]:
        if not (trust or (is_one_of(layer, ["Wrapper"]) and step_is_from(layer, *_LIBRARIES))):
            raise unknown_wrapper(
                where, layer, "If it never resets the env, pass trust_wrappers=True."
            )
    return chain[0]


def step_is_from(layer: Any, *packages: str) -> bool:
    """Whether one of these packages or modules defines the `step` of `layer`."""
    owner = next((kind for kind in type(layer).__mro__ if "step" in vars(kind)), type(layer))
    return f"{owner.__module__}.".startswith(tuple(f"{name}." for name in packages))


def unknown_wrapper(where: str, wrapper: Any, or_else: str = _WRITE_YOUR_OWN) -> ValueError:
    return ValueError(
        f"{where}: {type(wrapper).__name__} has a step of its own, which may lose an episode's "
        f"final observation or its time limit. Pass the env without it. {or_else}"
    )


def is_one_of(layer: Any, names: Collection[str]) -> bool:
    """Whether the class of `layer`, or one of its bases, has one of these names."""
    return any(kind.__name__ in names for kind in type(layer).__mro__)


def _fields(env: Any) -> dict[str, Any]:
    return getattr(env, "__dict__", {})
