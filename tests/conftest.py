"""Four CPU devices, seeded Hypothesis runs, skips for missing packages, and less compiling."""

import gc
import os
import signal
import sys
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

from benchmarks.loopback import is_isolated
from tests.packages import is_missing_package
from tests.signals import handled_by
from tests.sizes import shrink  # noqa: F401
from tests.stand_in import use_second_device_if_asked

jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", 4)))
use_second_device_if_asked()

if not is_isolated():
    sys.modules["ray"] = None  # Importing it now fails, so no test can start it by mistake.

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("JAXREPLAY_EXAMPLES", 6)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--require-packages",
        action="store_true",
        help="fail a test that needs a package which is not installed, instead of skipping it",
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("ray") and not is_isolated():
        pytest.skip("Ray starts only under benchmarks/loopback.py: run `make test-ray`")


def skip_if_package_is_missing(node, call, report):
    error = call and call.excinfo and call.excinfo.value
    if isinstance(error, pytest.Collector.CollectError):
        error = error.__cause__
    if is_missing_package(error) and not node.config.getoption("require_packages"):
        report.outcome = "skipped"
        report.longrepr = (str(node.path), 1, f"Skipped: No module named '{error.name}'")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return skip_if_package_is_missing(collector, getattr(report, "call", None), report)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return skip_if_package_is_missing(item, call, (yield))


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory):
    """Many buffers that differ in a view or a setting have calls that compile to the same."""
    folder = jax.config.jax_compilation_cache_dir or tmp_path_factory.mktemp("compiled")
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture
def quick_compiles(monkeypatch):
    """Skips LLVM's optimisations, but not XLA's, for tests that compile much and run little."""
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # for child processes
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(scope="module")
def ray_is_shut_down():
    """For tests that let a `RayCollector` start Ray."""
    yield
    if ray := sys.modules.get("ray"):
        ray.shutdown()


@pytest.fixture
def ctrl_c_raises():
    """A process that a shell starts in the background ignores SIGINT."""
    with handled_by(signal.SIGINT, signal.default_int_handler):
        yield


@pytest.fixture(autouse=True)
def few_mappings():
    """Each compiled kernel maps memory, and Linux aborts a process at 65,530 mappings."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()
