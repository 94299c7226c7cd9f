"""Makes a CPU behave like an accelerator in two ways: it is not the host, and fetches are seen."""

import contextlib
import os
import sys
from pathlib import Path

import jax
import pytest
from jax._src.array import ArrayImpl
from jax._src.lib import guard_lib

ROOT = Path(__file__).parents[1]


def use_second_device_if_asked():
    """With JAXREPLAY_SECOND_DEVICE=1, the default device is not the first CPU, which is the host.

    A child process of a test calls this before it uses JAX.
    """
    if os.environ.get("JAXREPLAY_SECOND_DEVICE") == "1":
        if jax.config.jax_num_cpu_devices < 2:
            jax.config.update("jax_num_cpu_devices", 2)
        jax.config.update("jax_default_device", jax.local_devices(backend="cpu")[1])


@contextlib.contextmanager
def guarded_fetches():
    """Disallows implicit device-to-host transfers in every thread, which a CPU never enforces.

    Fails on leaving if the package made a fetch that the guard forbids. The test's own fetches are
    free. Yields a list of every array that the package fetched, allowed or not.

    Before Python 3.12, `np.asarray` reads a CPU's array unseen.
    """
    fetched, forbidden, value = [], set(), ArrayImpl._value

    def fetch(array):
        if place := _caller_in_package():
            fetched.append(array)
            is_explicit = guard_lib.thread_local_state().explicit_device_get
            if jax.config.jax_transfer_guard_device_to_host == "disallow" and not is_explicit:
                forbidden.add(place)
        with jax.transfer_guard_device_to_host("allow"):
            return value.__get__(array)

    def no_buffer(array, flags):
        raise BufferError("Only a CPU's arrays have the buffer protocol.")

    before = jax.config.jax_transfer_guard_device_to_host
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ArrayImpl, "_value", property(fetch))
        patch.setattr(ArrayImpl, "__buffer__", no_buffer, raising=False)
        jax.config.update("jax_transfer_guard_device_to_host", "disallow")
        try:
            yield fetched
        finally:
            jax.config.update("jax_transfer_guard_device_to_host", before)
    assert not forbidden, f"implicit fetches at {', '.join(sorted(forbidden))}"


def _caller_in_package():
    """The innermost line of this repository or of a docstring on the stack, if the package's."""
    frame = sys._getframe(2)
    while frame:
        file = frame.f_code.co_filename
        if file.startswith(str(ROOT / "jaxreplay")):
            return f"{Path(file).relative_to(ROOT)}:{frame.f_lineno}"
        if file.startswith((str(ROOT / "tests"), "<doctest")):
            break
        frame = frame.f_back
    return None
