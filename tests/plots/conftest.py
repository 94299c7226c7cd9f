"""The shared scene, and figures that are closed after each test."""

import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

from tests.inspection.scene import filled


@pytest.fixture(scope="module")
def state():
    return filled()


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(autouse=True)
def no_windows():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")
