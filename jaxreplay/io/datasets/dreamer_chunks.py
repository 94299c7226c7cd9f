"""DreamerV3's replay files, whose names say which of them, and which of their rows, are real.

Its first release saves a chunk that is not yet full with uninitialised rows, and later saves it
again under another name.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

_NAME = re.compile(r"\d{8}T\d{6}F\d+-(?P<id>\w{22})-\w{22}-(?P<rows>\d+)\.npz")


def without_superseded(files: list[Path]) -> list[Path]:
    """`files`, with only the longest copy of each chunk."""
    chunks = {file: name for file in files if (name := _NAME.fullmatch(file.name))}
    by_length = sorted(chunks, key=lambda file: int(chunks[file]["rows"]))
    longest = {chunks[file]["id"]: file for file in by_length}
    return [x for x in files if x not in chunks or longest[chunks[x]["id"]] == x]


def written_rows(file: Path, arrays: Mapping[str, Any]) -> Mapping[str, Any]:
    """`arrays` without a chunk's uninitialised rows. Those of any other file pass."""
    if name := _NAME.fullmatch(file.name):
        rows = int(name["rows"])
        return jax.tree.map(lambda x: x[:rows] if x.shape[:1] > (rows,) else x, arrays)
    return arrays
