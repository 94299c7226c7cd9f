"""Runs the manual's code blocks and the docstrings' examples, and checks that none is missing."""

import doctest
import importlib
import inspect
import pkgutil
import re
import sys
import textwrap
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as rp
from jaxreplay import plots
from tests.packages import optional
from tests.stand_in import guarded_fetches

pyplot = optional("matplotlib.pyplot")

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^( *)```python\b.*?\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
PAGES = [*sorted(ROOT.glob("docs/**/*.md")), ROOT / "README.md"]
STARTS_RAY = re.compile(r"RayCollector\(|ray\.init\(")
pytestmark = pytest.mark.usefixtures("ray_is_shut_down")
QUICK_PAGES = ("README", "index", "custom")
MODULES = [
    importlib.import_module(found.name)
    for found in pkgutil.walk_packages(rp.__path__, "jaxreplay.")
    if not found.name.endswith("__main__")
]


def public(module):
    for name in module.__all__:
        value = getattr(module, name)
        if not isinstance(value, types.ModuleType):
            yield f"{module.__name__}.{name}", value
        elif value is not plots:
            yield from public(value)


PUBLIC = dict([*public(rp), *public(plots)])
API_INDEX = (ROOT / "docs/api.md").read_text("utf-8")


def public_methods(value):
    for member, method in inspect.getmembers_static(value) if inspect.isclass(value) else ():
        is_call = inspect.isfunction(method) or isinstance(method, property | classmethod)
        # flax gives each record its `replace`.
        if is_call and not member.startswith("_") and member != "replace":
            yield member


def names_in_first_column(text):
    cells = re.findall(r"^\|(.*?)\|", text, re.MULTILINE)
    return set(re.findall(r"`([\w.]+)`", " ".join(cells)))


def blocks(text):
    """Each block, after enough blank lines for a traceback to give the page's line numbers."""
    return [
        "\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2])
        for match in BLOCK.finditer(text)
    ]


def examples(module):
    names = {"rp": rp, "jax": jax, "jnp": jnp, "np": np, "__name__": module.__name__}
    return [test for test in doctest.DocTestFinder().find(module, globs=names) if test.examples]


def marks_for(module):
    sources = [example.source for test in examples(module) for example in test.examples]
    return [pytest.mark.ray] if any(map(STARTS_RAY.search, sources)) else []


def run(page, sources):
    namespace = {"__name__": "__main__"}
    for source in sources:
        exec(compile(source, str(page), "exec"), namespace)


@pytest.fixture
def scratch(tmp_path, monkeypatch, quick_compiles):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def test_blocks_are_found_with_their_line_numbers():
    text = "```sh\nls\n```\n```python\na = 1\n```\n- item\n\n  ```python\n  b = 2\n  ```\n"
    assert blocks(text) == ["\n" * 4 + "a = 1\n", "\n" * 9 + "b = 2\n"]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page.stem in QUICK_PAGES else pytest.mark.slow)
        for page in PAGES
        if blocks(page.read_text("utf-8"))
    ],
)
def test_page_runs(page, scratch):
    run(page, [block for block in blocks(page.read_text("utf-8")) if not STARTS_RAY.search(block)])


@pytest.mark.ray
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(map(STARTS_RAY.search, blocks(page.read_text("utf-8"))))],
    ids=lambda page: page.name,
)
def test_page_runs_with_its_blocks_that_start_ray(page, scratch):
    run(page, blocks(page.read_text("utf-8")))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "module",
    [
        pytest.param(module, id=module.__name__, marks=marks_for(module))
        for module in filter(examples, MODULES)
    ],
)
def test_docstring_examples_run(module, scratch):
    """Every public name has one, so this also shows that none trips a guard on fetches."""
    runner, report = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    for test in examples(module):
        assert any(example.want for example in test.examples), f"{test.name} shows no result"
        with guarded_fetches():
            runner.run(test, out=report.append)
    assert runner.failures == 0, "".join(report)


@pytest.mark.parametrize("name", PUBLIC)
def test_public_name_is_documented(name):
    value = PUBLIC[name]
    assert re.search(r"Examples?:\s+>>> ", value.__doc__ or ""), "its docstring has no example"
    is_listed = f"::: {name}\n" in (ROOT / "docs/reference.md").read_text("utf-8")
    assert is_listed, f"add '::: {name}' to docs/reference.md"
    for member in public_methods(value):
        assert inspect.getdoc(getattr(value, member)), f"{member} has no docstring"


@pytest.mark.parametrize("name", PUBLIC)
def test_public_name_is_in_the_api_index(name):
    short = name.replace("jaxreplay.plots.", "plots.").replace("jaxreplay.", "rp.")
    assert short in names_in_first_column(API_INDEX), f"add a row for `{short}` to docs/api.md"


@pytest.mark.parametrize("name", ["Buffer", "Replay", "Archive", "Queue", "Collector", "Actors"])
def test_api_index_lists_exactly_the_public_methods(name):
    section = API_INDEX.split(f"\n### {name}\n")[1].split("\n#")[0]
    assert names_in_first_column(section) == set(public_methods(getattr(rp, name)))


def test_every_page_is_in_the_site():
    listed = set(re.findall(r"[\w/-]+\.md", (ROOT / "mkdocs.yml").read_text("utf-8")))
    assert listed == {page.relative_to(ROOT / "docs").as_posix() for page in PAGES[:-1]}
