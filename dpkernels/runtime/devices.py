"""Finding devices by filter string."""

import contextlib
import functools
import importlib
import re
import sys
from collections.abc import Iterable
from typing import Protocol

from dpkernels import settings
from dpkernels.errors import DeviceNotFoundError
from dpkernels.plumbing.interrupts import uninterrupted
from dpkernels.runtime import driver_room
from dpkernels.runtime.backend import Device
from dpkernels.runtime.cuda import installation

_BACKENDS = ("opencl", "level_zero", "cuda", "hip")
_KINDS = ("cpu", "gpu", "accelerator")
_FILTER = re.compile(f"(?:({'|'.join(_BACKENDS)}):)?(?:({'|'.join(_KINDS)}):)?(?:([0-9]+):)?")


class Foreign(Protocol):
    """A SyclDevice, a SyclQueue, or dpnp's or CuPy's device."""


DeviceLike = Device | str | Foreign | None


@functools.cache
def discover(backend: str) -> list[Device] | Exception:
    """The devices of "sycl" or "cuda", or the reason why that backend does not load."""
    try:
        # A half-loaded stack cannot be loaded again.
        with uninterrupted(), contextlib.ExitStack() as stack:
            if backend == "sycl":
                import _dpkernels_loader

                _dpkernels_loader.prepare()
                stack.enter_context(driver_room.held())
            return importlib.import_module(f"dpkernels.runtime.{backend}.backend").discover()
    except Exception as error:  # CuPy reports a missing driver with classes of its own
        return error


def _found(backend: str) -> list[Device]:
    result = discover(backend)
    return [] if isinstance(result, Exception) else result


def cards_without_cupy() -> list[installation.Card]:
    return installation.cards() if isinstance(discover("cuda"), Exception) else []


def _not_found(problem: str) -> DeviceNotFoundError:
    listed = ", ".join(f"{found.filter_string} ({found.name})" for found in devices())
    idle = "".join(f". {card.name} is not in use: {card.cure}" for card in cards_without_cupy())
    return DeviceNotFoundError(
        f"{problem}. The devices here: {listed or 'none'}{idle}. "
        "`dpkernels doctor` says what is missing"
    )


@functools.cache
def _matching(term: str) -> tuple[Device, ...]:
    parsed = _FILTER.fullmatch(":".join(map(str.strip, term.lower().split(":"))) + ":")
    if parsed is None:
        raise _not_found(
            f"{term!r} is not a filter string: expected backend:kind:number or any part of it, "
            f"with a backend from {_BACKENDS} and a kind from {_KINDS}"
        )
    backend, kind, number = parsed.groups()
    candidates = _found("sycl") if backend != "cuda" else []
    if backend in (None, "cuda") and kind in (None, "gpu"):
        candidates = candidates + _found("cuda")
    matches = tuple(
        found
        for found in candidates
        if backend in (None, found.filter_string.split(":")[0]) and kind in (None, found.kind)
    )
    if number is None:
        return tuple(sorted(matches, key=lambda found: -found.preference))
    return matches[int(number) : int(number) + 1]


def devices(filter_string: str | None = None) -> list[Device]:
    """Every device, or those that match a filter such as "opencl", "gpu" or "gpu,cpu".

    The matches of each alternative come best first: CUDA's, then in dpctl's order of preference.
    """
    if filter_string is None:
        return _found("sycl") + _found("cuda")
    if not isinstance(filter_string, str):
        raise TypeError(f"devices: expected a filter string, got {type(filter_string).__name__}")
    matches = (found for term in filter_string.split(",") for found in _matching(term))
    return list(dict.fromkeys(matches))


def device(selector: DeviceLike = None) -> Device:
    """The device for a filter string (its first match), a SyclDevice or a SyclQueue."""
    if isinstance(selector, Device):
        return selector
    if selector is None:
        return default_device()
    if isinstance(selector, str):
        if matches := devices(selector):
            return matches[0]
        raise _not_found(f"no device matches {selector!r}")
    if dpctl := sys.modules.get("dpctl"):
        queue = getattr(selector, "sycl_queue", selector)
        if isinstance(queue, (dpctl.SyclQueue, dpctl.SyclDevice)):
            from dpkernels.runtime.sycl import backend as sycl

            if isinstance(queue, dpctl.SyclDevice):
                return sycl.on_hardware(queue)
            return sycl.on_queue(queue, "device")
    if (cupy := sys.modules.get("cupy")) and isinstance(selector, cupy.cuda.Device):
        return device(f"cuda:gpu:{selector.id}")
    raise TypeError(
        "device: expected a filter string, a dpkernels device, a SyclDevice or a SyclQueue, "
        f"got {type(selector).__name__}"
    )


def default_device() -> Device:
    """The device that DPKERNELS_DEVICE names, else the best GPU, else the CPU."""
    chosen = settings.device_filter()
    if matches := devices(chosen or "gpu,cpu"):
        return matches[0]
    raise _not_found(f"DPKERNELS_DEVICE={chosen} matches no device" if chosen else "no device")


def device_in_turn(place: int, like: Device | None = None) -> Device:
    """For the ranks of one host, which take its devices of the default's kind in turn."""
    backend = (like or default_device()).filter_string.rpartition(":")[0]
    allowed = devices((like is None and settings.device_filter()) or backend)
    alike = [each for each in allowed if each.filter_string.startswith(backend)]
    return alike[place % len(alike)]


def synchronize(device: DeviceLike = None) -> None:
    """Wait until a device has finished its work. Without an argument, that is the default
    device."""
    _selected(device).synchronize()


_selected = device


def common_device(caller: str, placed: Iterable[tuple[str, Device]]) -> Device | None:
    """Where a call runs, given the device of each named argument."""
    chosen, first = None, ""
    for name, place in placed:
        if chosen is None:
            chosen, first = place, name
        elif place is not chosen:
            if place.context is not chosen.context:
                contexts = " in another SYCL context" if place == chosen else ""
                raise ValueError(
                    f"{caller}: {first} is on {chosen.filter_string} but {name} is on "
                    f"{place.filter_string}{contexts}; move one with dk.asarray(x, device=...)"
                )
            chosen = chosen.beside(place)
    return chosen
