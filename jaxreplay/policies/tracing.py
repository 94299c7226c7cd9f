"""Saying what to do when a user's function cannot be traced."""

import contextlib
import re
from collections.abc import Iterator

import jax

from jaxreplay.policies.params import or_unjitted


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
