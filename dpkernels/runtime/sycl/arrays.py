"""Looking at dpnp's arrays and usm_ndarrays."""

import copyreg
from collections.abc import Callable, Hashable

import dpnp
import numpy as np

from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.strided import Reader, Strided
from dpkernels.runtime.sycl.backend import MEMORY_CLASSES, on_queue, usm_ndarray, wrap

_USM_TYPES = {kind: name for name, ours in MEMORY_CLASSES.items() for kind in ours.__mro__[:2]}


def _locate(array: usm_ndarray) -> Device:
    return on_queue(array.sycl_queue, _USM_TYPES.get(type(array.usm_data)) or array.usm_type)


def _describe(owner: dpnp.ndarray) -> Strided:
    array = owner._array_obj
    flags = array.flags
    geometry = (array._pointer, array.shape, array.strides, array.dtype)
    return Strided(*geometry, flags.c_contiguous, flags.writable, _locate(array), owner)


def _sign(owner: dpnp.ndarray) -> Hashable:
    array = owner._array_obj
    memory = _USM_TYPES.get(type(array.usm_data)) or array.usm_type
    return array.shape, array.strides, array.dtype, array.sycl_queue, memory


DPNP = Reader(_describe, lambda array: _locate(array._array_obj), _sign)
USM = Reader(lambda array: _describe(wrap(array)), _locate)


def _restored(host: np.ndarray, device: Device, bare: bool) -> Array:
    array = dpnp.asarray(host, sycl_queue=device.queue)
    device.synchronize()
    return array._array_obj if bare else array


def _reduce_array(array: dpnp.ndarray | usm_ndarray) -> tuple[Callable[..., Array], tuple]:
    bare = type(array) is usm_ndarray
    device = _locate(array if bare else array._array_obj)
    host = device.call_library("asnumpy", wrap(array) if bare else array)
    return _restored, (host, device, bare)


# Neither library can pickle or deep-copy its arrays, and models and their results are made of them.
copyreg.pickle(dpnp.ndarray, _reduce_array)
copyreg.pickle(usm_ndarray, _reduce_array)
