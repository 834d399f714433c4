"""Leaving to BLAS what follows a matrix product: a constant factor, a sum, or a rearrangement."""

import collections
import dataclasses

from dpkernels.functions.elementwise.tasks import Multiplication, Task
from dpkernels.functions.products.vendor import is_direct
from dpkernels.functions.views import strides_in
from dpkernels.language.expression import operands_of
from dpkernels.runtime.programs.steps import Step
from dpkernels.runtime.programs.virtual import Buffer, Role
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.jit.schedule import (
    Deferred,
    Schedule,
    elementwise,
    fills_buffer,
    has_effects,
    is_copy,
    rebuilt,
    sources,
    targets,
)

_ORDINARY = 1e-6, 1e6  # BLAS may apply a factor early, and reads nothing for a factor of 0


def _is_only(task: Task, operation: str) -> bool:
    expression = task.function.expression
    return [step for step in expression.steps if operands_of(step)] in (
        [(operation, 0, 1)],
        [(operation, 1, 0)],
    ) and expression.inputs == 2


def _rearranged(made: Strided, read: Strided, target: Strided) -> Strided | None:
    """Where the product's elements end, if `read` is a permutation of them."""
    order = sorted(range(len(read.shape)), key=lambda axis: -read.strides[axis])
    if not (fills_buffer(read.permuted(order)) and made.contiguous):
        return None
    strides = strides_in(made.shape, target.permuted(order))
    return None if strides is None else target.arranged(made.shape, strides)


class _Folding:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._reads = collections.Counter(a.owner for step in schedule.steps for a in sources(step))
        self._last = {a.owner: n for n, step in enumerate(schedule.steps) for a in step.arrays}
        self._written: dict[Buffer | None, int] = collections.defaultdict(lambda: -1)
        self._products: dict[Buffer, int] = {}  # their places among the steps
        self.steps: list[Step | None] = []
        self.moved: dict[Buffer, Strided] = {}

    def _can_wait(self, made: Buffer) -> bool:
        """Whether the product has no other reader, and could as well run now."""
        at = self._products[made]
        product = self.steps[at]
        assert product is not None
        memories = [None if a.owner.role.is_outside else a.owner for a in product.arrays[:2]]
        is_alone = self._reads[made] == 1 and made not in self._schedule.returned
        return is_alone and all(self._written[memory] < at for memory in memories)

    def _is_spent(self, array: Strided) -> bool:
        """Whether it lies in memory anyway, and nothing needs it after this step."""
        buffer = array.owner
        return (
            (buffer.role is Role.CARRIED or buffer in self._products)
            and fills_buffer(array)
            and self._last[buffer] == len(self.steps)
            and buffer not in self._schedule.returned
        )

    def _joined(self, product: Task, task: Task, read: Strided) -> Task | None:
        (made,), (target,), form = product.targets, task.targets, product.form
        assert isinstance(form, Multiplication)
        if len(product.operands) > 2 or (read.shape, read.dtype) != (target.shape, target.dtype):
            return None
        if is_copy(task):
            place = _rearranged(made, read, target)
            return product._replace(targets=[place]) if place else None
        others = [each for each in task.operands if each is not read]
        if len(others) != 1 or not (fills_buffer(read) and made.contiguous):
            return None
        (other,) = others
        if _is_only(task, "multiply") and type(other) is float:
            form = dataclasses.replace(form, scale=form.scale * other)
            scaled = product._replace(targets=[target.arranged(made.shape)], form=form)
            return scaled if _ORDINARY[0] < abs(form.scale) < _ORDINARY[1] else None
        if (
            _is_only(task, "add")
            and type(other) is Strided
            and (other.shape, other.dtype) == (target.shape, target.dtype)
            and self._is_spent(other)
            and all(each.owner is not other.owner for each in (read, *product.arrays))
        ):
            place = other.arranged(made.shape)
            return product._replace(operands=[*product.operands, place], targets=[place])
        return None

    def _folded(self, task: Task) -> Step | None:
        (target, *more), values = task.targets, self._schedule.values
        if more or target.owner not in values or not fills_buffer(target):
            return None
        for read in reversed(task.arrays):
            if read.owner in self._products and self._can_wait(read.owner):
                product = self.steps[at := self._products[read.owner]]
                assert isinstance(product, Deferred)
                if (joined := self._joined(product.task, task, read)) and is_direct(joined):
                    self.steps[at] = None
                    if (home := joined.targets[0].owner) is not target.owner:
                        self.moved[target.owner] = home.whole.on(home)
                        is_returned = target.owner in self._schedule.returned
                        self._last[home] = -1 if is_returned else self._last[target.owner]
                    return Deferred.of(joined)
        return None

    def take(self, step: Step) -> None:
        step = rebuilt(step, self.moved)
        if task := elementwise(step):
            step = self._folded(task) or step
        for memory in [None] * has_effects(step) + [array.owner for array in targets(step)]:
            self._written[memory] = len(self.steps)
        is_product = type(step) is Deferred and isinstance(step.form, Multiplication)
        if is_product and (made := step.arrays[-1].owner) in self._schedule.values:
            self._products[made] = len(self.steps)
        self.steps.append(step)


def with_folded_products(schedule: Schedule) -> Schedule:
    folding = _Folding(schedule)
    for step in schedule.steps:
        folding.take(step)
    return schedule.with_steps(list(filter(None, folding.steps)), folding.moved)
