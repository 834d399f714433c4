"""What a fused schedule means, computed by NumPy. No kernel is compiled, so it is quick."""

import functools

import numpy as np

import dpkernels as dk
from dpkernels.functions.elementwise.tasks import Counting, Reduction
from dpkernels.runtime.programs.virtual import Role
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.fusion import nodes
from dpkernels.transforms.fusion.indices import Axis
from dpkernels.transforms.fusion.launching import Fused
from dpkernels.transforms.fusion.views import offset_of
from dpkernels.transforms.fusion.work import as_task


def addresses(view):
    grid = np.indices(view.shape, sparse=True)
    return np.broadcast_to(offset_of(view) + sum(map(np.multiply, grid, view.strides)), view.shape)


class Memory(dict):
    """A flat array for each buffer. The arguments are contiguous, and new memory holds NaN."""

    def __init__(self, arguments):
        self.arguments = [dk.asnumpy(each).ravel().copy() for each in arguments]

    def __missing__(self, buffer):
        if buffer.role is Role.ARGUMENT:
            return self.arguments[buffer.path[0]]
        assert buffer.role is Role.NEW
        return self.setdefault(buffer, np.full(buffer.whole.shape, np.nan).ravel())

    def read(self, view):
        return self[view.owner][addresses(view)].astype(view.dtype)

    def write(self, view, places, values):
        """A write must reach each element of its view once, and nothing else."""
        places, values = np.broadcast_arrays(places, values)
        assert np.array_equal(np.sort(places, None), np.sort(addresses(view), None))
        self[view.owner][places] = values


def run_task(task, memory):
    operands = [memory.read(x) if type(x) is Strided else x for x in task.operands]
    if isinstance(task.form, Counting):
        results = [np.arange(task.targets[0].shape[0])]
    else:
        results = task.function.expression._replace(returns_tuple=True)(*operands)
    if isinstance(form := task.form, Reduction):
        whole = np.broadcast_to(results[0], form.shape)
        results = [getattr(np, form.operation)(whole, form.axes, keepdims=True)]
    for target, values in zip(task.targets, results):
        memory.write(target, addresses(target), values)


def run_group(stores, memory):
    """Each of the kernel's axes is an axis of every value."""
    places = {}

    def place(axis):
        return places.setdefault(axis, -1 - len(places))

    def term(each):
        if type(each) is Axis:
            return np.arange(each.size).reshape(-1, *[1] * (-1 - place(each)))
        return divmod(index(each.whole), each.base)[not each.is_quotient]

    def index(each):
        return each.offset + sum(factor * term(x) for x, factor in each.terms)

    @functools.cache
    def value(node):
        match node:
            case nodes.Scalar():
                return node.value
            case nodes.Position():
                return index(node.index)
            case nodes.Load(definition=None):
                found = memory[node.views[0].owner].take(index(node.address), mode="clip")
            case nodes.Load():
                found = value(node.definition)
            case nodes.Call():
                expression = node.function.expression._replace(returns_tuple=False)
                found = expression(*map(value, node.operands))
            case nodes.Choice():
                inside = functools.reduce(np.logical_and, [index(x) >= 0 for x in node.conditions])
                found = np.where(inside, value(node.inside), value(node.inputs()[-1]))
            case nodes.Reduce():
                whole = np.broadcast_arrays(value(node.body), *map(term, node.bound))[0]
                along = tuple(map(place, node.bound))
                found = getattr(np, node.operation)(whole, along, keepdims=True)
        return np.asarray(found).astype(node.dtype)

    for store, values in [(each, value(each.value)) for each in stores]:
        memory.write(store.view, index(store.address), values)


def run(schedule, arguments):
    """Its results, and then its arguments as it leaves them."""
    memory = Memory(arguments)
    with np.errstate(all="ignore"):
        for step in schedule.steps:
            if type(step) is Fused:
                run_group(step.stores, memory)
            elif members := getattr(step, "members", None):
                for each in members:
                    run_group(each.stores, memory)
            else:
                run_task(as_task(step), memory)
    left = [x.reshape(given.shape) for x, given in zip(memory.arguments, arguments)]
    return [*map(memory.read, schedule.results), *left]
