"""Reads the text of a compiled program, as the CPU, GPU and TPU compilers print it."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

_COMPUTATION = re.compile(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%([\w.-]+) = (.*?) ([\w-]+)\(([^\n]*)", re.MULTILINE)
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\](\{[^}]*\})?")
_FAST_MEMORY = "S(1)"
_TYPE_LETTERS = {"u": "u", "i": "s", "f": "f"}

NO_WORK = frozenset(
    {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
    | {"while", "call", "conditional", "add-dependency", "after-all"}
)
"""Operations that move no data themselves."""
_IN_PLACE = frozenset({"scatter", "dynamic-update-slice"})


class ArrayType(NamedTuple):
    """What tells an array from others, whatever its shape and layout have become."""

    element: str
    size: int

    @classmethod
    def of(cls, dtype: Any, shape: tuple[int, ...]) -> "ArrayType":
        dtype = np.dtype(dtype)
        return cls(f"{_TYPE_LETTERS[dtype.kind]}{8 * dtype.itemsize}", math.prod(shape))


class Instruction(NamedTuple):
    name: str
    operation: str
    results: tuple[ArrayType, ...]
    """Those in the device's main memory. A TPU moves small arrays to its fast one as it likes."""
    operands: tuple[str, ...]
    attributes: str

    def computation(self, role: str) -> str | None:
        """The one that it names as `calls`, for a fusion, or as `body`, for a loop."""
        found = re.search(rf"\b{role}=%([\w.-]+)", self.attributes)
        return found[1] if found else None


def parse(text: str) -> dict[str, list[Instruction]]:
    """Each computation's instructions. The entry computation comes last."""
    return {
        name: [_instruction(*parts) for parts in _INSTRUCTION.findall(body)]
        for name, body in _COMPUTATION.findall(text)
    }


def _instruction(name: str, result: str, operation: str, rest: str) -> Instruction:
    transfer = operation.endswith("-start") and _FAST_MEMORY in result
    results = tuple(
        ArrayType(element, math.prod(int(size) for size in sizes.split(",") if size))
        for element, sizes, layout in _ARRAY.findall(result)
        if not transfer and _FAST_MEMORY not in layout
    )
    operands = re.split(r"\), \w+=", rest, maxsplit=1)[0]
    names = tuple(re.findall(r"%([\w.-]+)", operands))
    return Instruction(name, operation, results, names, rest[len(operands) :])


def rewritten_arrays(text: str) -> dict[ArrayType, set[str]]:
    """The arrays that a program makes whole from another of their type, and by which operations."""
    computations = parse(text)
    fused = {x.computation("calls") for body in computations.values() for x in body}

    def work(instruction: Instruction, array: ArrayType) -> Iterator[str]:
        if (name := instruction.computation("calls")) is None:
            yield instruction.operation
        for inner in computations.get(name or "", ()):
            if array in inner.results:
                yield from work(inner, array)

    found: dict[ArrayType, set[str]] = {}
    for body in (body for name, body in computations.items() if name not in fused):
        results = {x.name: x.results for x in body}
        for x in body:
            if x.operation.endswith("-start"):  # Its "-done" has the result.
                continue
            for array in set(x.results).intersection(a for o in x.operands for a in results[o]):
                operations = set(work(x, array)) - NO_WORK
                if operations and not (operations & _IN_PLACE and "select" not in operations):
                    found.setdefault(array, set()).update(operations)
    return found
