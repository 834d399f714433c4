"""`@autotune`, and the launch of such a kernel."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dpkernels import compiler, settings
from dpkernels.errors import UnfitError
from dpkernels.kernels import arguments
from dpkernels.kernels.autotuning import trials
from dpkernels.kernels.kernel import Kernel, kernel
from dpkernels.kernels.store import bundle, cache
from dpkernels.kernels.submission import Sizes, Submission, is_checked, prepare
from dpkernels.plumbing import trees
from dpkernels.plumbing.pickling import Immutable, reduce_decorated
from dpkernels.runtime.programs.numbers import Number
from dpkernels.runtime.programs.recording import Recording, current_recording, perform
from dpkernels.runtime.programs.steps import Step, StepKind

Config = Mapping


class _Call(NamedTuple):
    shape: Sizes
    given: dict[str, object]  # a value for each parameter that no config sets
    local_size: Sizes | None


class TunedKernel(Immutable):
    """A kernel that `launch` runs with the fastest of its configs. `best_config` is the last one
    that it chose."""

    def __init__(self, plain: Kernel, configs: Sequence[Config], key: Sequence[str]) -> None:
        self.__name__, self.__doc__, self.py_func = plain.__name__, plain.__doc__, plain.py_func
        self._kernel, self._configs, self._key = plain, configs, key
        self._tuned = dict.fromkeys(name for config in configs for name in config)
        self._rankings: dict[Hashable, list[int]] = {}
        self.best_config: dict[str, object] | None = None
        names = plain.parameters.names
        for name in [*key, *self._tuned]:
            if name not in names and (name != "local_size" or name in key):
                raise ValueError(
                    f"autotune: {self.__name__} has no parameter {name}, but ({', '.join(names)})"
                )
            if name in key and name in self._tuned:
                raise ValueError(f"autotune: {name} cannot be both in the key and in a config")
        self._defaults = plain.parameters.defaults()
        for name, config in itertools.product(self._tuned, configs):
            if name not in {*config, *self._defaults, "local_size"}:
                raise ValueError(
                    f"autotune: the config {config} lacks {name}, which has no default"
                )

    def __repr__(self) -> str:
        return f"<autotuned kernel {self.__name__}>"

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return reduce_decorated(
            self,
            self.py_func,
            _Decorator(self._configs, self._key, self._kernel.options.checks_indices),
        )

    def __call__(self, *given: object, **keywords: object) -> None:
        self._kernel()

    __getitem__ = __call__

    def launch(
        self, shape: Sizes, given: tuple, keywords: dict[str, object], local_size: Sizes | None
    ) -> None:
        parameters = self._kernel.parameters
        named = [*parameters.names[: len(given)], *keywords]
        for name in named + ["local_size"] * (local_size is not None):
            if name in self._tuned:
                raise TypeError(f"{self.__name__}: autotune chooses {name}, so a launch cannot")
        chosen = {name: None for name in self._tuned if name != "local_size"}
        bound = parameters.bind(given, {**keywords, **chosen})
        free = {name: value for name, value in bound.items() if name not in chosen}
        self._run(_Call(shape, free, local_size))

    def _values(self, call: _Call, number: int) -> dict[str, object]:
        return {**self._defaults, **call.given, **self._configs[number]}

    def _fitting(self, call: _Call, order: Iterable[int]) -> Iterator[tuple[int, Submission]]:
        reasons = []
        for number in order:
            values, config = self._values(call, number), self._configs[number]
            local_size = config.get("local_size", call.local_size)
            try:
                yield number, prepare(self._kernel, call.shape, values, local_size)
            except UnfitError as error:
                reasons.append(f"\n  {config}: {error}")
        if len(reasons) == len(self._configs):
            raise ValueError(f"{self.__name__}: no config can run this launch:{''.join(reasons)}")

    def _situation(self, call: _Call, found: arguments.Arguments) -> tuple:
        """All but the constants that a ranking depends on."""
        keyed = [
            found.arrays[name].shape
            if name in found.arrays
            else self._kernel.key_of(name, call.given[name])
            for name in self._key
            if name not in self._kernel.parameters.constants
        ]
        device = found.device
        place = device.name, device.driver_version, device.limits.compute_units, device.tuning
        checked = is_checked() or self._kernel.options.checks_indices
        return *place, checked, found.signature, *keyed

    def _file_key(self, call: _Call, situation: tuple) -> str:
        described: list[object] = [compiler.fingerprint(), repr(situation)]
        for number, config in enumerate(self._configs):
            specialised = self._kernel.specialised(self._values(call, number))
            constants = self._kernel.parameters.constants
            others = {n: x for n, x in config.items() if n not in constants and not callable(x)}
            described += [specialised.captured().program, repr(others)]
        return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()

    def _run(self, call: _Call) -> None:
        parameters, everything = self._kernel.parameters, range(len(self._configs))
        names = [name for name in parameters.at_run_time if name in call.given]
        found = arguments.read(self.__name__, names, call.given)
        situation = self._situation(call, found)
        constants = [name for name in parameters.constants if name in call.given]
        key = situation, *[self._kernel.key_of(name, call.given[name]) for name in constants]
        if bundle.recording():  # the machine that gets the bundle tunes for itself
            list(self._fitting(call, everything))
        if key not in self._rankings:
            file_key = self._file_key(call, situation)
            if (ranking := cache.read_ranking(file_key, len(self._configs))) is None:
                fitting = dict(self._fitting(call, everything))
                launches = [each.launch for each in fitting.values() if each.launch]
                if not launches:
                    return
                written = {n for each in launches for n in each.written if n < len(found.arrays)}
                if recording := current_recording():
                    self._defer(call, found, written, recording, key)
                    return
                seconds = trials.timed(fitting, [*found.arrays.values()], written)
                ranking = sorted(everything, key=lambda number: seconds.get(number, math.inf))
                cache.write_ranking(file_key, ranking)
                for number in sorted(seconds, key=ranking.index):
                    config, taken = self._configs[number], 1e3 * seconds[number]
                    settings.log(f"autotune: {self.__name__} with {config} took {taken:.4f} ms")
            self._rankings[key] = ranking
        # The key need not decide the range, which the fastest config's groups may not divide.
        number, submission = next(self._fitting(call, self._rankings[key]))
        self.best_config = dict(self._configs[number])
        submission.perform()

    def _defer(
        self,
        call: _Call,
        found: arguments.Arguments,
        written: set[int],
        recording: Recording,
        key: Hashable,
    ) -> None:
        """A recording has no values to time with. So its first run tunes, and then it is stale."""
        names, shape, local_size = list(found.arrays), call.shape, call.local_size
        others = {name: value for name, value in call.given.items() if name not in names}
        numbers = [leaf for leaf in trees.leaves(others) if type(leaf) is Number]

        def run(*real: object) -> None:
            now = dict(zip(map(id, numbers), real[len(names) :]))
            values = trees.substituted(others, lambda leaf: now.get(id(leaf), leaf))
            self._run(_Call(shape, {**values, **dict(zip(names, real))}, local_size))

        asked = itertools.count()
        recording.guards[lambda: not next(asked) or key not in self._rankings] = ()
        placed = list(found.arrays.values())
        perform(
            Step(
                self.__name__, found.device, run, placed, sorted(written), numbers, StepKind.OPAQUE
            )
        )


@dataclass(frozen=True)
class _Decorator:
    configs: Sequence[Config]
    key: Sequence[str]
    checked: bool

    def __call__(self, function: Callable[..., None]) -> TunedKernel:
        checked = self.checked and (type(function) is not Kernel or function.options.checks_indices)
        return TunedKernel(kernel(function, checked=checked), self.configs, self.key)


def autotune(
    configs: Iterable[Config], key: str | Sequence[str] = (), *, checked: bool = True
) -> Callable[[Callable[..., None]], TunedKernel]:
    """Have `launch` choose the fastest of `configs` for a kernel, which must all compute the same.

    A config is a dict of some of the kernel's arguments, and perhaps of a `local_size`. They are
    timed once for each device, each signature, and each value of the arguments that `key` names;
    an array there counts by its shape. The choice is kept on disk. Trials write only to copies.
    `checked` is as for `kernel`.
    """
    listed = [] if callable(configs) else list(configs)
    if not listed or not all(isinstance(config, Mapping) for config in listed):
        raise TypeError(
            "autotune: expected one or more dicts, as in @dk.autotune([{'size': 8}, {'size': 16}], "
            f"key=['x']), got {configs!r}"
        )
    names = [key] if isinstance(key, str) else list(key)
    return _Decorator([dict(each) for each in listed], names, checked)
