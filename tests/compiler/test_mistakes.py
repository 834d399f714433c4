"""What a newcomer writes, and what each is told."""

import importlib.util
import re

import pytest

import dpkernels as dk
from dpkernels import language as dl
from tests.support import host_only

pytestmark = host_only
MODULE = """import math, random
import numpy as np
import dpkernels as dk
from dpkernels import language as dl
GLOBAL = dk.zeros(4)
def plus(a, b): return a + b
def forgetful(a): a + 1
def newcomer(item, x, matrix, n, size: dl.constexpr = 4):
    i = item.get_id(0)
    {}
"""
LINE = MODULE.count("\n")
MISTAKES = {
    "matrix[i] = matrix[0]": "cannot assign a whole row or array at once; write a loop",
    "x[1:3] = x[0:2]": "cannot assign a whole row",
    "x[i] = matrix[i]": "cannot assign a whole row",
    "x[i] = matrix[i, 1:][0]": "cannot slice an array",
    "x[i] = dk.exp(x[i])": "cannot use dk.exp: it runs on the host.* use math.exp",
    "x[i] = dk.arcsin(x[i])": "use math.asin",
    "x[i] = dk.sum(x)": "write a loop over the elements, or dl.lane_sum",
    "x[i] = np.where(n, 1, 2)": "use dl.where",
    "x[i] = np.square(x[i])": r"use the operator \*\*",
    "t = np.zeros(3)": "use dl.private_array",
    "x[i] = random.random()": "pass in an array from dk.random",
    "x[i] = GLOBAL[0]": "GLOBAL: it is an array on a device; pass it as an argument",
    "dk.launch(plus, 1, x)": "launch each kernel from Python",
    "x[i] = float('many')": "could not convert string to float: 'many'",
    "x[i] = x.sum()": "an array in a kernel has shape.* and no sum",
    "x[i] = x.reshape(2, 2)[0, 0]": "no reshape; .* before the launch",
    "x[i] = matrix.T[0, 1]": "and no T",
    "x[i] = x[i].astype(dl.int32)": "float32 has no astype; .* dl.cast",
    "x[i] = max(x)": "take several numbers or a tuple, got one 1-D float32 array",
    "y = x + 1": r"\+ does not work on whole arrays",
    "x[x > 0] = 1": "> does not work on whole arrays",
    "x[i] = matrix[i] @ x": "has no @",
    "x[i] = math.exp(x)": "expected a number or a vector, got 1-D float32 array",
    "x[i / 2] = 1": "an index must be an integer, got float; divide with //",
    "x[i] = x[0, 0]": "takes one index for each axis, got 2",
    "x[i] = n[0]": "int64 is not an array",
    "x[i] = x(i)": "array is not a function",
    "x[i] = x.shape[1]": "past the end of a tuple",
    "rows, columns = x.shape": "cannot unpack a tuple of 1 into 2 names",
    "x[item] = 1": r"its position is item.get_id\(0\)",
    "x[item.get_id] = 1": "get_id is a method: call it",
    "x[item.get_id(1)] = 1": "axis from 0 to 0: the range has one axis",
    "x[item.get_global_size(0)] = 1": "has no get_global_size; use item.get_range",
    "x[item.get_local_idx(0)] = 1": "did you mean get_local_id",
    "x[dl.program_id(0)] = 1": "dl has no program_id; use item.get_group_id",
    "dl.syncthreads()": "use dl.barrier",
    "dl.barrier()": r"wrong arguments for barrier\(item",
    "dl.atomic_add(x[0], 1.0)": "take an array .* and then an index",
    "dl.atomic_add(x, 1.0)": r"takes \(array, index, value\)",
    "t = [0.0] * 4; t[i] = 1.0": "has no lists; use a tuple, or dl.private_array",
    "t = [j for j in range(3)]": "has no lists",
    "t = {1: 2}": "has no dicts",
    "x[0] = sum(x[j] for j in range(3))": "has no generators",
    "t = (1.0, 2.0); t[0] = 3.0": "tuple of 2 float cannot be changed in place",
    "x[0] = (1, 2.0)[i]": "needs a constant index",
    "t = f'{i}'": "makes no strings",
    "for j in range(n / 2): x[j] = 0": "range takes integers, got float; divide with //",
    "for j in range(0, n, x[0]): x[j] = 0": "range takes integers, got float32",
    "for j in range(0, n, 0): x[j] = 0": "step of a range must not be 0",
    "for j in n: x[j] = 0": "cannot run over int64; use range",
    "for j in reversed(range(3)): x[j] = 0": "count down",
    "try: x[0] = 1\n    except Exception: pass": "no exceptions to catch",
    "import os": "cannot import",
    "global GLOBAL; GLOBAL = 1": "cannot assign to a global",
    "yield 1": "cannot yield",
    "assert n > 0": "cannot raise or assert",
    "x[i] = matrx[0, 0]": "matrx is not defined; did you mean matrix",
    "x[i] = exp(x[i])": "exp is not defined; .* math.exp",
    "x[0] = t; t = 1": "t is used before it has a value",
    "x[i] = plus(1)": r"wrong arguments for plus\(a, b\): missing .* 'b'",
    "x[i] = forgetful(1)": "does a helper lack its return",
    "t = dl.local_array(n, dl.float32)": "must be a compile-time constant.* dl.constexpr",
    "t = dl.local_array(4, 'float32')": "dtype such as dl.float32 .* got the string 'float32'",
    "x[0] = dl.load(x, 0, 4)": "vector of 4 float32 does not fit in one element; use dl.store",
    "x[0] = dl.load(x, 0, 4)[i]": "index must be a compile-time constant",
    "if dl.load(x, 0, 4) > 0: x[0] = 1": "must be a single value.* use dl.where",
    "size = 3": "size is a dl.constexpr, so it cannot be assigned",
    "for j in dl.static_range(n): x[j] = 0": "static_range takes 1 to 3 compile-time integers",
    "for j in dl.static_range(10**9): x[j] = 0": "unrolls at most 1,024 steps",
    "for j in dl.static_range(size): break": "no break or continue",
    "t = dl.static_range(3)": "only at the head of a for loop",
    "print(x)": "print takes numbers.* got 1-D float32 array; print its elements",
    "print('%d' % i)": "only print takes them, as in print",
    "print(f'{x[0]:d}')": "Unknown format code 'd'",
    "print(f'{i:{n}}')": "a format must be a constant string",
    "print(i, file=None)": "print takes sep, end and flush",
}
INSIDES = r"meminfo|numba|Literal|UniTuple|USM|getitem|setitem|addrspace|\$\d|_constant\d"


def refusal(body, folder):
    (path := folder / "newcomer.py").write_text(MODULE.format(body))
    specification = importlib.util.spec_from_file_location("newcomer", path)
    specification.loader.exec_module(module := importlib.util.module_from_spec(specification))
    with pytest.raises(dk.CompileError) as caught:
        dk.launch(dk.kernel(module.newcomer), 1, dk.zeros(4), dk.zeros((4, 4)), 2)
    return str(caught.value).splitlines()


@pytest.mark.parametrize(("body", "message"), MISTAKES.items(), ids=range(len(MISTAKES)))
def test_a_mistake_is_told_in_the_users_words_with_its_line(body, message, tmp_path):
    cause, place, line = refusal(body, tmp_path)
    assert re.search(message, cause) and not re.search(INSIDES, cause)
    assert place.endswith(f'newcomer.py", line {LINE}') and line.strip() == body.splitlines()[0]


def test_a_variable_of_two_types(tmp_path):
    cause, *_ = refusal("total = 0.0\n    for j in range(n): total += dl.load(x, 0, 4)", tmp_path)
    assert "total is a float on one path and a vector of 4 float32 on another" in cause


@dk.kernel
def itemless(x, out):
    out[0] = x[0]


@dk.kernel
def scaled(item, x, scale, *, size: dl.constexpr):
    x[0] = scale * size


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (lambda x: dk.launch(itemless, 1, x, x), r"write def itemless\(item, x, out\)\n.*line \d+"),
        (lambda x: dk.launch(itemless, 1, x=x, out=x), "first parameter receives the work-item"),
        (lambda x: dk.launch(scaled, 1, x, 2.0), r"takes \(x, scale, size\).* and no size"),
        (lambda x: dk.launch(scaled, 1, x, 2.0, 3), "give size by name"),
        (lambda x: dk.launch(scaled, 1, x, 2.0, scale=1), "got scale twice"),
        (lambda x: dk.launch(scaled, 1, x, 2.0, size=1, sise=1), "got sise besides"),
        (lambda x: dk.launch(scaled, 1, x, "two", size=1), "scale: .* with dl.constexpr"),
        (lambda x: dk.launch(scaled, 1, x, [2], size=1), "scale: .* make it a tuple"),
        (lambda x: dk.launch(scaled, 1, x, 2, size=x), "size: an array on a device cannot be a"),
        (lambda x: dk.launch(scaled, 1, x, 2, size={}), "size: a dict cannot be a"),
        (lambda x: dk.launch(scaled, 1.5, x, 2, size=1), "the range must be an integer"),
        (lambda x: dk.launch(scaled.py_func, 1, x), "decorated with @dk.kernel"),
        (lambda x: scaled(x), r"dk.launch\(scaled, shape"),
        (lambda x: scaled[1](x), r"dk.launch\(scaled, shape"),
        (lambda x: dk.kernel(lambda item, *rest: None), r"cannot take \*args"),
    ],
)
def test_a_launch_that_does_not_match_its_kernel(launch, message):
    with pytest.raises(TypeError, match=message):
        launch(dk.zeros(1))
