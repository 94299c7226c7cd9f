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
_BUNDLES = frozenset({"tuple", "while", "call", "conditional", "opt-barrier"})
_MOVES = frozenset({"copy", "transpose", "reshape", "select", "convert", "all-gather"})
_ARITHMETIC = frozenset({"add", "multiply", "xor", "or", "shift-left", "shift-right-logical"})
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
    if operation == "call" and "to_apply=%parallel_" in rest:  # An older XLA's threaded kernel.
        operation, rest = "fusion", rest.replace("to_apply=", "calls=")
    transfer = operation.endswith("-start") and _FAST_MEMORY in result
    results = tuple(
        ArrayType(element, math.prod(int(size) for size in sizes.split(",") if size))
        for element, sizes, layout in _ARRAY.findall(result)
        if not transfer and _FAST_MEMORY not in layout
    )
    operands = re.split(r"\), \w+=", rest, maxsplit=1)[0]
    names = tuple(re.findall(r"%([\w.-]+)", operands))
    return Instruction(name, operation, results, names, rest[len(operands) :])


def copied_arrays(text: str) -> dict[ArrayType, set[str]]:
    """The arrays that a program moves whole, and by which operations.

    Storage is never computed with as a whole, so arrays that arithmetic leads to or from are left
    out: they are the caller's, such as random bits, and only share a type with it.
    """
    computations = parse(text)
    fused = {x.computation("calls") for body in computations.values() for x in body}

    def work(instruction: Instruction, array: ArrayType) -> Iterator[str]:
        if (name := instruction.computation("calls")) is None:
            yield instruction.operation.removesuffix("-done")
        for inner in computations.get(name or "", ()):
            if array in inner.results:
                yield from work(inner, array)

    found: dict[ArrayType, set[str]] = {}
    for body in (body for name, body in computations.items() if name not in fused):
        for array, chain in _chains(body):
            steps = [(x, set(work(x, array)) - NO_WORK) for x in chain]
            if any(operations & _ARITHMETIC for _, operations in steps):
                continue
            names = {x.name for x in chain}
            for x, operations in steps:
                in_place = operations & _IN_PLACE and "select" not in operations
                from_its_like = names.intersection(x.operands) or "all-gather" in operations
                if from_its_like and not in_place and operations & _MOVES:
                    found.setdefault(array, set()).update(operations & _MOVES)
    return found


def _chains(body: list[Instruction]) -> Iterator[tuple[ArrayType, list[Instruction]]]:
    """Groups of instructions that make arrays of one type from each other."""
    chain_of: dict[tuple[str, ArrayType], list[Instruction]] = {}
    for x in body:
        if x.operation in _BUNDLES or (x.operation == "parameter" and len(x.results) > 1):
            continue
        for array in set(x.results):
            linked = (y for name in x.operands for y in chain_of.get((name, array), ()))
            chain = [*{y.name: y for y in linked}.values(), x]
            chain_of.update({(y.name, array): chain for y in chain})
    distinct = {id(chain): (array, chain) for (_, array), chain in chain_of.items()}
    return iter(distinct.values())
