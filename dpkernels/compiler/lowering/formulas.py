"""Unrolling a `language.formula.Formula` into straight-line code."""

from collections import Counter

from llvmlite import ir
from numba import types
from numba.core.errors import TypingError

from dpkernels.compiler.lowering.arithmetic import fused_multiply_add
from dpkernels.compiler.lowering.emitter import Emitter, Value
from dpkernels.compiler.lowering.kernel_types import piece_sizes
from dpkernels.language.formula import FormulaTable


def unroll(formula: FormulaTable, e: Emitter, *arguments: Value) -> Value:
    tuples = [e.members(argument) for argument in arguments]
    if [len(members) for members in tuples] != formula["lengths"]:
        raise TypingError(f"the formula takes tuples of lengths {formula['lengths']}")
    inputs = [member for members in tuples for member in members]
    lanes, dtype = max(value.lanes for value in inputs), inputs[0].dtype
    pieces = [[e.split(v, lanes) if v.lanes > 1 else None for v in members] for members in tuples]
    columns = []
    for number, size in enumerate(piece_sizes(lanes)):
        leaves = [
            [split[number] if split else value.ir for value, split in zip(members, splits)]
            for members, splits in zip(tuples, pieces)
        ]
        columns.append(_evaluate(formula, e, leaves, dtype, size))
    return e.pack([e.join(result, dtype, lanes) for result in zip(*columns)])


def _evaluate(
    formula: FormulaTable, e: Emitter, leaves: list[list[ir.Value]], dtype: types.Type, size: int
) -> list[ir.Value]:
    """Steps on scalars stay scalar. A product that one sum alone uses is fused into it."""
    steps, results = formula["steps"], formula["results"]
    uses = Counter(results)
    uses.update(operand for step in steps if step[0] in ("add", "mul") for operand in step[1:])
    fused = {}
    for index, step in enumerate(steps):
        if step[0] == "add":
            products = [n for n in step[1:] if steps[n][0] == "mul" and uses[n] == 1]
            if products:
                fused[index] = products[-1]
    skipped = set(fused.values())
    scalar = e.context.get_value_type(dtype)
    values: dict[int, ir.Value] = {}
    spread: dict[int, ir.Value] = {}

    def widened(index: int) -> ir.Value:
        if index not in spread:
            value = values[index]
            spread[index] = e.splat(value, size) if value.type == scalar else value
        return spread[index]

    def alike(*indices: int) -> list[ir.Value]:
        found = [values[index] for index in indices]
        return found if all(v.type == scalar for v in found) else [widened(n) for n in indices]

    for index, (operation, *operands) in enumerate(steps):
        if operation == "input":
            values[index] = leaves[operands[0]][operands[1]]
        elif operation == "constant":
            values[index] = scalar(operands[0])
        elif index in fused:
            addend = sum(operands) - fused[index]
            values[index] = fused_multiply_add(e, *alike(*steps[fused[index]][1:], addend))
        elif index not in skipped:
            instruction = e.builder.fadd if operation == "add" else e.builder.fmul
            values[index] = instruction(*alike(*operands))
    return [widened(index) for index in results]
