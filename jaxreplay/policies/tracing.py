"""Jitting a user's function, and saying so if tracing fails or would freeze a value."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxreplay.policies.generators import generator_states
from jaxreplay.policies.params import or_unjitted
from jaxreplay.records import PyTree


def jit_checked(
    where: str, who: str, function: Any, params: PyTree, body: Callable[..., Any], *args: Any
) -> Any:
    """Returns `jax.jit(body)`, traced for `args`. `body` calls the user's `function` on `params`.

    It warns if the function draws from one of the host's generators, or if a second trace differs
    from the first. Each check finds what the other can miss: a coin that falls the same way twice,
    and a source that is no generator.
    """
    before = generator_states(function, params)
    jitted = jax.jit(body)
    with tracing_explained(where, who):
        first = jitted.trace(*args).jaxpr
    if generator_states(function, params) != before or not _traces_alike(first, body, args):
        name = getattr(function, "__qualname__", type(function).__name__)
        warnings.warn(
            f"{where}: the {who} ({name}) draws random numbers on the host, or uses another value "
            "that changes from call to call. It is jitted, so one such value is now frozen for "
            "every step. Draw from a policy's `key` with jax.random (rp.random_policy does, for "
            f"uniform actions), and pass changing values in params{or_unjitted(where)}.",
            RuntimeWarning,
            stacklevel=2,
        )
    return jitted


@contextlib.contextmanager
def tracing_explained(where: str, who: str) -> Iterator[None]:
    """Replaces the errors of code that cannot be traced with one that gives the fix."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ == "TraceContextError":
            raise TypeError(
                f"{where}: the {who} is jitted, but changes an NNX module that it closes over, as "
                f"Rngs and Dropout do. Pass the module as params{or_unjitted(where)}."
            ) from error
        from_jax = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
        cause = str(error).partition("\n")[0]
        # An operation between a traced array and None is an ordinary mistake.
        if from_jax or (re.search("Tracer|traced array", cause) and "NoneType" not in cause):
            raise TypeError(
                f"{where}: the {who} is jitted, but fails on traced arrays, as NumPy, PyTorch and "
                f"a Python `if` do. Write it with jax.numpy{or_unjitted(where)}. It raised: {cause}"
            ) from error
        raise


def _traces_alike(first: Any, body: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    """Whether tracing `body` again gives the program `first`."""
    try:
        second = jax.jit(lambda *args: body(*args)).trace(*args).jaxpr
    except AssertionError:  # As from `chex.assert_max_traces`.
        return True
    except Exception:  # It worked before, so it keeps state, such as a key that it splits.
        return False
    # Callbacks and custom derivatives are printed with their addresses.
    texts = [re.sub(r"0x[0-9a-f]+", "", str(jaxpr)) for jaxpr in (first, second)]
    return texts[0] == texts[1] and all(map(_same_constant, first.consts, second.consts))


def _same_constant(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(second, jax.core.Tracer):  # The first trace left it behind.
        return False
    if jax.dtypes.issubdtype(first.dtype, jax.dtypes.prng_key):
        first, second = jax.random.key_data(first), jax.random.key_data(second)
    return np.asarray(first).tobytes() == np.asarray(second).tobytes()
