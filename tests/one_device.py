"""A pytest plugin for a machine with fewer than four devices, such as one with a GPU.

A test is skipped when it asks for a device other than the first, or calls `pmap`.
"""

import functools
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import pytest

DEVICES = 4
_OURS = tuple(str(Path(__file__).parents[1] / name) for name in ("tests", "docs"))


def _skip():
    pytest.skip("It needs several devices.", allow_module_level=True)


class _FirstOnly(Sequence):
    def __init__(self, device):
        self.device = device

    def __getitem__(self, index):
        if index in (0, slice(1)):
            return [self.device][index]
        _skip()

    def __len__(self):
        _skip()

    def __array__(self, dtype=None, copy=None):
        _skip()


def _asked_by_a_test():
    return sys._getframe(2).f_code.co_filename.startswith(_OURS)


def pytest_configure(config):
    real_devices, real_make_mesh, real_pmap = jax.devices, jax.make_mesh, jax.pmap

    @functools.wraps(real_devices)
    def devices(backend=None):
        found = real_devices(backend)
        return _FirstOnly(found[0]) if _asked_by_a_test() and len(found) < DEVICES else found

    @functools.wraps(real_make_mesh)
    def make_mesh(shape, *args, devices=None, **kwargs):
        if _asked_by_a_test() and math.prod(shape) > len(devices or real_devices()):
            _skip()
        return real_make_mesh(shape, *args, devices=devices, **kwargs)

    @functools.wraps(real_pmap)
    def pmap(*args, **kwargs):
        if _asked_by_a_test() and len(real_devices()) < DEVICES:
            _skip()
        return real_pmap(*args, **kwargs)

    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    for function in devices, make_mesh, pmap:
        patch.setattr(jax, function.__name__, function)
