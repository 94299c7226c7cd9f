"""`load_dataset`'s reading alone, which compiles nothing, and the advice in its errors."""

import ast
import re

import numpy as np

from jaxreplay.io import streams
from jaxreplay.io.datasets import sources
from jaxreplay.io.datasets.columns import Options, ReadPass


def read_with_report(source, extras=(), **arguments):
    report, extras = ReadPass(), extras if isinstance(extras, dict) else dict.fromkeys(extras)
    with sources.open_source(source, Options(extras=extras, **arguments)) as blocks:
        steps, first = streams.concatenated([block[1:] for block in blocks(report)])
    np.testing.assert_array_equal(first, np.append(True, (steps.terminated | steps.truncated)[:-1]))
    return steps, report


def read(source, **arguments):
    return read_with_report(source, **arguments)[0]


def pairs(steps):
    """Each `obs` with the one that follows it in its episode, or with None."""
    if steps.next_obs is None:
        ends = (steps.terminated | steps.truncated).tolist()
        obs = steps.obs.tolist()
        return [(x, None if ends[t] else obs[t + 1]) for t, x in enumerate(obs)]
    return list(zip(steps.obs.tolist(), steps.next_obs.tolist(), strict=True))


def advice(error):
    """Each argument that an error spells out in full, as keywords."""
    found = re.findall(r"(\w+)=(\{[^{}]*[^.]\}|\[[^][]*[^.]\]|'[\w-]+')", str(error))
    return [{name: ast.literal_eval(value)} for name, value in found if "..." not in value]
