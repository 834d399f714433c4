"""What is known of an op apart from how it is called: its schema, rules, reference and samples."""

from __future__ import annotations

import collections
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from dpkernels.core.schema import Parameter, Schema
from dpkernels.plumbing.pickling import Immutable

F = TypeVar("F", bound=Callable[..., object])
revisions: collections.Counter[str] = collections.Counter()  # how often a name has been redefined


@dataclass
class Rules:
    vjp: Callable[..., object] | None = None
    jvp: Callable[..., object] | None = None
    batch: Callable[..., object] | None = None
    # For an op that writes: from its arguments, the new values of its targets, as other arrays.
    pure: Callable[..., object] | None = None
    # For an op that needs real arrays: from its arguments, blank ones like its results.
    blank: Callable[..., object] | None = None
    takes_needs: bool = False
    # From the positions of the arguments that need a gradient, those whose values the rule reads.
    reads: Callable[[set[int]], Container[int]] | None = None
    reads_result: bool = True
    # The arguments that the gradient rule writes. It must get those very arrays, and never copies.
    updates: tuple[int, ...] = ()
    # The arguments whose arrays no user can reach, so that a tape need not digest them.
    private: tuple[int, ...] = ()
    jvp_takes_needs: bool = False
    takes_absent_cotangents: bool = False
    returns_bfloat16: bool = False  # a uint16 result then holds bits, and has a gradient


class Definition(Immutable, ABC):
    __name__: str

    def __init__(
        self,
        name: str,
        function: Callable[..., object],
        parameters: Sequence[Parameter],
        mutates: Sequence[str] = (),
        prepared: bool = False,
    ) -> None:
        functools.update_wrapper(self, function)
        self.name, self.mutates, self.is_prepared = name, tuple(mutates), prepared
        self.schema, self.rules = Schema(name, function, parameters, mutates), Rules()
        self.body = function
        self.reference: Callable[..., object] | None = None
        self._samples: Callable[..., Any] | None = None
        self.built_in = str(getattr(function, "__module__", "")).startswith("dpkernels.")

    def __repr__(self) -> str:
        return str(self.schema)

    @abstractmethod
    def __call__(self, *given: object, **keywords: object) -> Any: ...

    def register_reference(self, function: F) -> F:
        """The same computation in plain NumPy, which `opcheck` compares with."""
        self.reference = function
        return function

    def register_vjp(self, rule: F) -> F:
        """`rule(grad, out, *arguments)` returns a gradient, or None, for each argument.

        A rule with a `needs` keyword gets one flag per argument, saying which are wanted.
        """
        revisions[self.name] += self.rules.vjp is not None
        self.rules.vjp, self.rules.takes_needs = rule, "needs" in inspect.signature(rule).parameters
        return rule

    def register_jvp(self, rule: F) -> F:
        """`rule(tangents, out, *arguments)` returns a tangent, or None, for each result.

        `tangents` has one for each argument, and None for static ones. Those that do not move have
        zeros; a rule with a `needs` keyword gets None instead, and one flag per argument.
        """
        revisions[self.name] += self.rules.jvp is not None
        self.rules.jvp = rule
        self.rules.jvp_takes_needs = "needs" in inspect.signature(rule).parameters
        return rule

    def register_batch(self, rule: F) -> F:
        """`rule(size, batched, *arguments)` returns the results of `size` examples, batch first.

        `batched` has a flag per argument: whether it has the examples along a new first axis.
        """
        revisions[self.name] += self.rules.batch is not None
        self.rules.batch = rule
        return rule

    def register_samples(self, function: F) -> F:
        """`function()` or `function(rng)` yields tuples of arguments for `opcheck(op)`."""
        self._samples = function
        return function

    def samples(self, seed: int = 0) -> list[tuple]:
        if self._samples is None:
            return []
        seeded = (
            [np.random.default_rng(seed)] if inspect.signature(self._samples).parameters else []
        )
        return [tuple(sample) for sample in self._samples(*seeded)]
