"""The op behind `scan`, `fori_loop` and `while_loop`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from dpkernels.core.tracer import is_inexact_array
from dpkernels.errors import NoRuleError
from dpkernels.functions import statistics
from dpkernels.functions.elementwise.catalogue import copy
from dpkernels.functions.views import stacked, swap_axes
from dpkernels.kernels.store import bundle
from dpkernels.runtime import arrays, devices
from dpkernels.runtime.backend import Device, Run
from dpkernels.runtime.geometry import Array, Shape
from dpkernels.runtime.programs.numbers import Number, fixed_integer
from dpkernels.transforms.control import examples
from dpkernels.transforms.control.bodies import Body, Lowering, lifted, perform_nested, staged
from dpkernels.transforms.control.iteration import Iteration, Turns
from dpkernels.transforms.control.one_kernel.choice import FEWEST_STEPS, as_one_kernel
from dpkernels.transforms.control.one_kernel.running import Course
from dpkernels.transforms.graphs import derived
from dpkernels.transforms.graphs.equations import Graph
from dpkernels.transforms.graphs.holders import Copies, GraphOp, Saving
from dpkernels.transforms.graphs.invariants import hoisted
from dpkernels.transforms.jit import pipeline
from dpkernels.transforms.tape import Tape

Length = int | Number | None  # with None, the loop runs while the first of its carry is true


class Blank(NamedTuple):
    shape: Shape
    dtype: np.dtype
    device: Device

    @staticmethod
    def like(x: Array) -> Blank:
        return Blank(x.shape, x.dtype, arrays.device_of(x))

    def zeros(self) -> Array:
        return arrays.zeros(*self)


def chosen(values: Sequence, flags: Sequence[bool]) -> list:
    return [x for x, flag in zip(values, flags) if flag]


def spread(values: Sequence, flags: Sequence[bool]) -> list:
    """The inverse of `chosen`, with None elsewhere."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in flags]


def present(values: Sequence) -> list[bool]:
    return [x is not None for x in values]


def _or_zeros(values: Sequence, flags: Sequence[bool], blanks: Sequence[Blank]) -> list:
    return [
        blank.zeros() if x is None else x for x, blank in chosen(list(zip(values, blanks)), flags)
    ]


def _settled(
    flags: Sequence[bool], stage: Callable[[list[bool]], tuple[Body, Sequence[bool]]]
) -> tuple[Body, list[bool]]:
    """A carry that a transformation touches in one iteration is touched in the next from its start.
    `stage` gives the flags of the new carry from those of the old."""
    while True:
        body, after = stage(list(flags))
        if (joined := [a or b for a, b in zip(flags, after)]) == list(flags):
            return body, joined
        flags = joined


class Loop(GraphOp):
    """Its operands are the length, the carry, the scanned arrays, and what the body closes over.
    Its results are the last carry, and the body's other results, stacked."""

    def __init__(self, name: str, graph: Graph, carried: int, scanned: int, reverse: bool) -> None:
        self.__name__, self.graphs, self._graph = (
            name,
            {"reversed body" if reverse else "body": graph},
            graph,
        )
        self._carried, self._scanned, self._reverse = carried, scanned, reverse
        self.own_operands = start = 1 + carried + scanned
        self.written, self.assigned = (
            [n + 1 for n in graph.positions(memories) if n + 1 >= start]
            for memories in (graph.written, graph.assigned)
        )

    def _split(self, operands: Sequence) -> tuple[list, list, list]:
        """For the operands, or for a flag of each."""
        middle, end = 1 + self._carried, self.own_operands
        return list(operands[1:middle]), list(operands[middle:end]), list(operands[end:])

    def _again(self, body: Body, length: Length, carry: Sequence, scanned: Sequence) -> list:
        return looped(self.__name__, body, length, carry, scanned, self._reverse)

    def run(self, operands: Sequence) -> list:
        length, (carry, scanned, constants) = operands[0], self._split(operands)
        lowering = Lowering(Body(self._graph, constants), carry, scanned)
        models = lowering.schedule.results[len(carry) :]
        stacks = [arrays.allocate((length, *x.shape), x.dtype, x.device) for x in models]
        carry = list(map(copy, carry))
        if type(length) is not Number and length is not None and length <= 0:
            return carry + stacks
        slots, takes_length = [*lowering.inputs, *lowering.made], type(length) is Number
        made, results = [x.whole for x in lowering.made], list(map(slots.index, lowering.results))
        turns, reverse = Turns(len(carry), len(scanned), made, results), self._reverse
        places = [x.whole.device for x in (*slots, *lowering.shared)]
        device = places[0] if places else devices.default_device()

        fixed, sliced = None if takes_length else length, list(map(arrays.describe, scanned))

        course = Course(fixed, reverse, is_conditional=length is None)

        def replayed() -> tuple[Run, list[Number]]:
            block, numbers = lowering.finished()
            shared = len(lowering.shared)
            return Iteration(device, block, turns, shared, fixed, reverse, takes_length), numbers

        def finish() -> tuple[Run, list[Number]]:
            whole = None
            if fixed is None or fixed >= FEWEST_STEPS:
                with pipeline.unless_unavailable():
                    whole = as_one_kernel(self.__name__, lowering, sliced, course)
            if whole and bundle.recording():
                replayed()  # which a larger body needs
            run, numbers = whole or replayed()
            return run, [length] * takes_length + numbers

        perform_nested(self.__name__, device, scanned, carry + stacks, [lowering], finish)
        return carry + stacks

    def on_copies(self, operands: Sequence, copies: Copies) -> list:
        """What the body assigns to joins the carry."""
        (carry, scanned, constants), count = self._split(operands), self._carried

        def step(now: list, slices: list) -> list:
            values = [None, *now[:count], *slices, *lifted(constants)]
            for position, value in zip(copies.roots, now[count:]):
                values[position] = value
            results = copies.call(lambda _, *given: self._graph.replay(*given), values)
            end = len(results) - len(copies.roots)
            return results[:count] + results[end:] + results[count:end]

        carry += [operands[position] for position in copies.roots]
        results = self._again(staged(step, carry, scanned), operands[0], carry, scanned)
        return results[:count] + results[len(carry) :] + results[count : len(carry)]

    def batched(self, size: int, flags: list[bool], operands: list) -> tuple[list, Sequence[bool]]:
        (carry, scanned, constants), (first, of_scanned, of_constants) = map(
            self._split, (operands, flags)
        )
        scanned = [swap_axes(x, 0, 1) if flag else x for x, flag in zip(scanned, of_scanned)]
        found: list[bool] = []

        def widened(now: Sequence[bool]) -> list:
            return [stacked(size, was or not flag, x) for x, was, flag in zip(carry, first, now)]

        def stage(now: list[bool]) -> tuple[Body, list[bool]]:
            def step(values: list, slices: list) -> list:
                given, marks = (
                    [*values, *slices, *lifted(constants)],
                    now + of_scanned + of_constants,
                )
                results, found[:] = derived.batched(self._graph.replay, size, marks, given, now)
                return results

            return staged(step, widened(now), scanned), found

        body, settled = _settled(first, stage)
        if operands[0] is None and settled[0]:
            return self._until_all_stop(size, widened([True] * len(carry)), constants, of_constants)
        results = self._again(body, operands[0], widened(settled), scanned)
        for n in range(len(carry), len(results)):
            results[n] = swap_axes(results[n], 0, 1) if found[n] else results[n]
        return results, found

    def _until_all_stop(
        self, size: int, carry: list, constants: list, flags: list[bool]
    ) -> tuple[list, list[bool]]:
        """An example that has stopped keeps its carry."""
        examples.expect_no_effects(self.__name__, self.written)
        every = [True] * len(carry)
        if not size:
            return list(map(copy, carry)), every

        def step(now: list, slices: list) -> list:
            old, given = now[1:], [*now[1:], *lifted(constants)]
            if self._graph.may_fail:
                given = examples.with_donors(old[0], given, every + flags)
            results, _ = derived.batched(self._graph.replay, size, every + flags, given, every)
            new = [examples.selected(old[0], x, y) for x, y in zip(results, old)]
            return [statistics.any(new[0]), *new]

        carry = [statistics.any(carry[0]), *carry]
        return self._again(staged(step, carry), None, carry, [])[1:], every

    def pushed(self, operands: list, tangents: list[Array | None]) -> tuple[list, list]:
        (carry, scanned, constants), (first, of_scanned, of_constants) = map(
            self._split, (operands, tangents)
        )
        count, blanks, sliced = len(carry), list(map(Blank.like, carry)), present(of_scanned)
        both, found = scanned + chosen(of_scanned, sliced), [False]

        def stage(now: list[bool]) -> tuple[Body, list[bool]]:
            def step(values: list, slices: list) -> list:
                given = [*values[:count], *slices[: len(scanned)], *lifted(constants)]
                moved = spread(values[count:], now) + spread(slices[len(scanned) :], sliced)
                results, moved = derived.pushed(
                    self._graph.replay, given, moved + lifted(of_constants)
                )
                found[:] = present(moved)
                kept = _or_zeros(moved, now, blanks)
                return (
                    results[:count] + kept + results[count:] + chosen(moved[count:], found[count:])
                )

            return staged(step, carry + _or_zeros(first, now, blanks), both), found

        body, settled = _settled(present(first), stage)
        results = self._again(body, operands[0], carry + _or_zeros(first, settled, blanks), both)
        middle = count + sum(settled)
        end = middle + len(found) - count
        moved = spread(results[count:middle], settled) + spread(results[end:], found[count:])
        return results[:count] + results[middle:end], moved

    def taped(self, tape: Tape, operands: Sequence) -> list:
        """What is the same in each iteration is computed before the loop, and so saved once."""
        length, (carry, scanned, constants) = operands[0], self._split(operands)
        runs = isinstance(length, int) and length > 0 and not self.written
        if (
            runs
            and not tape.is_checkpointing
            and (parts := hoisted(self._graph, self.own_operands - 1))
        ):
            before, inside = parts
            return self._again(Body(inside, before.replay(*constants)), length, carry, scanned)
        return super().taped(tape, operands)

    def saving(self, operands: list, needs: list[bool]) -> Saving:
        if operands[0] is None:
            results = self(*operands)
            return Saving(results, list(map(is_inexact_array, results)), _refuse_gradient, [])
        length = fixed_integer(operands[0])
        (carry, scanned, constants), (first, of_scanned, of_constants) = map(
            self._split, (operands, needs)
        )
        count, total = len(carry), len(self._graph.outputs)
        steady = [n for n in range(len(constants)) if n + self.own_operands not in self.written]
        backward: derived.Linearisation
        origins: list[tuple[bool, int | Number]] = []  # whether it is scanned, and its number

        def stage(now: list[bool]) -> tuple[Body, list[bool]]:
            def step(values: list, slices: list) -> list:
                nonlocal backward
                inside, marks = lifted(constants), now + of_scanned + of_constants
                results, backward = derived.linearised(
                    self._graph.replay, [*values, *slices, *inside], marks
                )
                known = {
                    derived.identity(x): (True, n)
                    for n, x in enumerate([*slices, *results[count:]])
                }
                known.update({derived.identity(inside[n]): (False, n) for n in steady})
                origins.clear()
                for x in backward.saved:
                    if type(x) is not Number and derived.identity(x) not in known:
                        known[derived.identity(x)] = True, len(slices) + len(results) - count
                        results.append(x)
                    origins.append((False, x) if type(x) is Number else known[derived.identity(x)])
                return results

            return staged(step, carry, scanned), backward.moving

        body, settled = _settled(first, stage)
        results = self._again(body, length, carry, scanned)
        stacks = scanned + results[count:]
        saved = [
            n if type(n) is Number else (stacks if is_stack else constants)[n]
            for is_stack, n in origins
        ]
        reverse = _Reverse(
            backward,
            length,
            not self._reverse,
            [is_stack for is_stack, _ in origins],
            first,
            settled,
            sum(of_scanned),
            list(map(Blank.like, carry)),
            list(map(Blank.like, chosen(constants, of_constants))),
        )
        return Saving(results[:total], settled + backward.moving[count:], reverse, saved)


def _refuse_gradient(saved: list, cotangents: list[Array | None]) -> NoReturn:
    raise NoRuleError(
        "dk.grad cannot go back through a while_loop, or a fori_loop whose bounds are traced "
        "arrays, as it cannot store an unknown number of steps; use dk.scan for a fixed number, or "
        "dk.jvp"
    )


class _Reverse(NamedTuple):
    """A scan's gradient: a scan the other way. It carries the cotangents of the carry, and the sums
    of the gradients of what the body closes over."""

    backward: derived.Linearisation
    length: int
    reverse: bool
    is_stack: list[bool]  # of each saved value: whether it has a slice for each iteration
    needs: list[bool]  # of the first carry
    moving: list[bool]  # of the carry, inside the loop
    scanned: int  # the scanned arrays that need a gradient
    carry: list[Blank]
    constants: list[Blank]  # those that need a gradient

    def __call__(self, saved: list, cotangents: list[Array | None]) -> list[Array | None]:
        count, traced = len(self.carry), sum(self.moving)
        of_carry, of_stacks = cotangents[:count], cotangents[count:]
        stacks, has = chosen(saved, self.is_stack), present(of_stacks)
        scanned, found = stacks + chosen(of_stacks, has), [False]
        totals = [blank.zeros() for blank in self.constants]

        def stage(now: list[bool]) -> tuple[Body, list[bool]]:
            after: list[bool] = []

            def step(values: list, slices: list) -> list:
                sliced = spread(slices, self.is_stack)
                given = [
                    y if flag else lifted([x])[0]
                    for x, y, flag in zip(saved, sliced, self.is_stack)
                ]
                seeds = spread(values, now) + spread(slices[len(stacks) :], has)
                so_far = [None] * (traced + self.scanned) + values[sum(now) :]
                gradients = self.backward.pull(given, seeds, so_far)
                earlier, of_slices = (
                    spread(gradients, self.moving),
                    gradients[traced:][: self.scanned],
                )
                after[:], found[:] = present(earlier), present(of_slices)
                sums = gradients[traced + self.scanned :]
                return _or_zeros(earlier, now, self.carry) + sums + chosen(of_slices, found)

            return staged(step, _or_zeros(of_carry, now, self.carry) + totals, scanned), after

        body, settled = _settled(present(of_carry), stage)
        carry = _or_zeros(of_carry, settled, self.carry) + totals
        results = looped("scan", body, self.length, carry, scanned, self.reverse)
        first = chosen(spread(results, settled), self.needs)
        return first + spread(results[len(carry) :], found) + results[sum(settled) : len(carry)]


def looped(
    name: str, body: Body, length: Length, carry: Sequence, scanned: Sequence, reverse: bool
) -> list:
    loop = Loop(name, body.graph, len(carry), len(scanned), reverse)
    return loop(length, *carry, *scanned, *body.captured)
