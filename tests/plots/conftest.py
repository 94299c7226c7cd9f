"""The shared scene, and figures that are closed after each test."""

import pytest

from tests.inspection.scene import filled
from tests.packages import optional

pyplot = optional("matplotlib.pyplot")
Figure = optional("matplotlib.figure", "Figure")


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
