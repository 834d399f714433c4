"""Calls of the array API and of NumPy, as source text over a namespace `xp` and a few arrays."""

import re

import numpy as np

STANDARD = """
xp.acosh(2 + xp.abs(x)) + xp.asinh(x) + xp.atanh(xp.tanh(x) / 2) + xp.atan2(x, y)
xp.logaddexp(x, y) + xp.hypot(x, y) + xp.copysign(x, y) * xp.reciprocal(2 + xp.abs(y))
xp.clip(x, min=y), xp.clip(x, max=0.5), xp.clip(x, -0.5, 0.5), xp.clip(x)
xp.round(x * 3), xp.signbit(x), xp.real(x), xp.logical_xor(b, x > 0)
xp.bitwise_left_shift(i, 3), xp.bitwise_right_shift(i, 1), xp.pow(i, 2)
xp.arange(7), xp.arange(2, 20, 3, dtype=xp.int32), xp.arange(5, 1)
xp.arange(1, -1, -0.25, dtype=xp.float32), xp.linspace(-1, 2, 7, dtype=xp.float32)
xp.linspace(0, 1, 4, endpoint=False, dtype=xp.float32), xp.linspace(3, 4, 1, dtype=xp.float32)
xp.eye(3, 5, k=1, dtype=xp.float32) @ v, xp.eye(2, dtype=xp.int32)
xp.full((2, 3), 7), xp.full(2, True), xp.ones((2, 0), dtype=xp.float32)
xp.zeros_like(i), xp.ones_like(x), xp.full_like(x, 2.5), xp.full_like(i, 3, dtype=xp.int32)
xp.tril(x), xp.triu(x, k=1), xp.tril(i, k=-2)
xp.meshgrid(v, y[:, 0]), xp.meshgrid(v, y[:, 0], v[:2], indexing="ij")
xp.asarray(x, copy=True), xp.astype(i, xp.float32), xp.reshape(x, (-1, 5), copy=True)
xp.broadcast_arrays(x, v, y[:, :1])
xp.concat([x, x], axis=-1), xp.concat([x, v], axis=None)
xp.expand_dims(x, axis=(0, -1)), xp.squeeze(x[:, :1, :], axis=1)
xp.flip(x), xp.flip(x, axis=(0, 2))
xp.moveaxis(x, (0, 1), (-1, 0)), xp.permute_dims(x, (1, 2, 0)), xp.matrix_transpose(x)
xp.roll(x, 7), xp.roll(x, (1, -2), axis=(0, 2))
xp.tile(y, (2, 1, 3)), xp.tile(x, (2,)), xp.tile(v, (0,))
xp.unstack(x, axis=1)
xp.repeat(x, 2, axis=1), xp.repeat(y, 3)
xp.diff(x, n=2, axis=1), xp.diff(y, prepend=y[:, :2], append=y[:, :1])
xp.cumulative_sum(x, axis=1), xp.cumulative_sum(v, include_initial=True)
xp.cumulative_sum(i, axis=0), xp.cumulative_sum(i, axis=-1, dtype=xp.float32)
xp.cumulative_prod(x, axis=-1), xp.cumulative_prod(y, axis=0, include_initial=True)
xp.prod(x, axis=(0, 2), keepdims=True), xp.prod(v), xp.prod(x[:, :0, :], axis=1), xp.prod(i, axis=0)
xp.sum(i, dtype=xp.float32), xp.sum(x, axis=())
xp.var(x), xp.var(x, axis=(0, 2), correction=1), xp.std(x, axis=1, keepdims=True)
xp.all(b), xp.any(b, axis=0), xp.all(i, axis=-1, keepdims=True), xp.count_nonzero(i, axis=1)
xp.argmax(x), xp.argmin(x, axis=1), xp.argmax(i, axis=0, keepdims=True)
xp.sort(x), xp.sort(x, axis=0, descending=True)
xp.argsort(i, axis=0), xp.argsort(i, descending=True)
xp.searchsorted(xp.sort(v), x), xp.searchsorted(xp.sort(i[0, :]), i, side="right")
xp.searchsorted(v, y, sorter=xp.argsort(v))
xp.isin(i, i[0, :2]), xp.isin(i, 2)
xp.take_along_axis(y, i, axis=0), xp.take_along_axis(y, -i, axis=-1)
xp.matmul(i[:, :4], i), xp.vecdot(x, v), xp.vecdot(x, y, axis=-2)
xp.tensordot(x, y), xp.tensordot(x, y, axes=((1,), (0,))), xp.tensordot(v, y, axes=0)
xp.linalg.cross(x[..., :3], y[:, 2:]), xp.linalg.outer(v, y[:, 0])
xp.linalg.diagonal(x, offset=1), xp.linalg.diagonal(x, offset=-2), xp.linalg.trace(x)
xp.linalg.vector_norm(x), xp.linalg.vector_norm(x, axis=(0, 2), keepdims=True, ord=1)
[xp.linalg.vector_norm(x, axis=1, ord=p) for p in (0, 3, -1, xp.inf, -xp.inf)]
[xp.linalg.matrix_norm(m, ord=p) for p in ("fro", "nuc", 1, -1, 2, -2, xp.inf, -xp.inf)]
xp.linalg.solve(m, y), xp.linalg.solve(m, y[:, 0]), xp.linalg.inv(m)
xp.linalg.det(m), xp.linalg.slogdet(-m[:, :3, :3])
xp.linalg.cholesky(m), xp.linalg.cholesky(m @ xp.matrix_transpose(m), upper=True)
xp.linalg.eigvalsh(m), xp.linalg.eigh(m).eigenvectors ** 2, xp.linalg.svdvals(m[:, :3, :])
xp.linalg.matrix_power(m, 3), xp.linalg.matrix_power(m, -2), xp.linalg.matrix_power(m, 0)
"""

SHAPED_BY_DATA = """
xp.nonzero(i), xp.nonzero(x > 0), xp.nonzero(v > 100)
xp.repeat(y, i[0, :], axis=1)
xp.unique_all(i)
xp.sort(xp.unique_values(x)), xp.unique_counts(i), xp.unique_inverse(i)
"""

NUMPYS = """
xp.isin(i, i[0, :2], invert=True), xp.cumsum(x), xp.cumsum(b, 1), xp.cumprod(y, axis=0)
xp.std(x, 0, ddof=1), xp.var(x, axis=-1, keepdims=True), xp.mean(x, 1), xp.arcsinh(x)
xp.round(x * 10, 1), xp.swapaxes(x, 0, -1), xp.ravel(y), xp.squeeze(x[:1, :, :1])
xp.sort(y, None), xp.argsort(x, 1), xp.clip(x, None, 0.5), xp.diff(x, 1, 0)
xp.dot(x, v), xp.dot(y, x.swapaxes(1, 2)), xp.dot(v, v[0]), xp.outer(y, v)
xp.pad(x, 1), xp.pad(y, ((0, 2), (3, 1)), constant_values=((1, 2), (3, 4)))
[xp.pad(y, (2, 7), mode) for mode in ("edge", "reflect", "symmetric", "wrap")]
xp.einsum("bij,ij->b", x, y), xp.einsum("bij,kj", x, y), xp.einsum("...j,j->j...", x, v)
xp.einsum("bii->bi", m), xp.einsum("bii", m), xp.einsum("ij->", y), xp.einsum("i,j", v, v)
xp.einsum("aij,bik,kl,j->bal", x, m, y, v), xp.einsum("ij,ij->ij", y, y[:1])
xp.linalg.norm(x), xp.linalg.norm(y, 1), xp.linalg.norm(x, axis=-1), xp.linalg.norm(x, 1, (2, 0))
"""

EVERYDAY = """
xp.hstack([v, v]), xp.vstack([v, y]), xp.dstack([y, y]), xp.column_stack([y.T, v]), xp.append(y, v)
xp.block([[y, y[:, :1]], [v, v[0]]]), xp.atleast_3d(v, y, x), xp.array_split(x, 3, 2)
xp.hsplit(x, 2)
xp.delete(y, [0, 2], 1), xp.insert(y, 1, v, 0), xp.insert(v, [0, 3], v[:2]), xp.rot90(x, 3, (2, 1))
xp.lib.stride_tricks.sliding_window_view(x, (2, 3), (2, 1)), xp.fliplr(x), xp.vander(v, 3)
xp.reshape(x, (5, -1), order="F"), xp.ravel(x, "F"), xp.copy(y, order="F")
xp.array([v, v], order="F")
xp.diag(v, -1), xp.diag(y, 1), xp.trace(x, 0, 2, 1), xp.kron(y, x), xp.kron(i, i[0]), xp.vdot(y, y)
xp.deg2rad(x), xp.degrees(x), xp.sinc(x), xp.cbrt(x), xp.fabs(x)
xp.fmod(x, y + xp.sign(y) / 8), xp.fmod(i - 2, 2)
xp.fmax(x, n), xp.fmin(n, x), xp.heaviside(y, 0.5), xp.nan_to_num(n, nan=2), xp.isclose(n, y)
xp.angle(y)
xp.median(x), xp.median(x, (0, 2), keepdims=True), xp.median(i, 1), xp.nanmedian(n, 1), xp.ptp(x, 1)
[xp.quantile(x, 0.35, 1, method=k) for k in ("linear", "lower", "higher", "nearest", "midpoint")]
xp.percentile(y, np.array([[10, 100]], "f4"), 0), xp.nanquantile(n, 0.3)
xp.average(y, 1, 1 + v * v)
xp.nansum(n, 0), xp.nanprod(n), xp.nanmean(n, 1), xp.nanvar(n, 1, ddof=1), xp.nanstd(n)
xp.nancumsum(n, 1)
xp.nanmax(n, 1), xp.nanmin(n), xp.nanargmax(n, 0), xp.nanargmin(n)
xp.select([y > 1, y < 0], [y, v], 3)
xp.cov(y), xp.cov(v, y, ddof=0), xp.cov(y, rowvar=False), xp.cov(v), xp.corrcoef(y)
xp.corrcoef(v, y[0])
xp.gradient(x), xp.gradient(y, 0.5, edge_order=2)
xp.gradient(x, xp.cumsum(1 + v * v), axis=2, edge_order=2)
xp.interp(x, xp.sort(v), y[0]), xp.interp(x, xp.sort(v), y[1], -7, 9)
xp.interp(x, v, y[2], period=2)
[xp.convolve(*p, k) for p in ((v, y[:, 0]), (v[:2], v)) for k in ("full", "same", "valid")]
[xp.correlate(*p, k) for p in ((v, y[:, 0]), (v[:2], v)) for k in ("full", "same", "valid")]
xp.unwrap(x * 3), xp.polyval(v, y), xp.polyfit(v, y.T, 2), xp.lexsort([v, i[0]])
xp.digitize(x, xp.sort(v))
xp.histogram(x, 4), xp.histogram(y, 3, (-1, 1), weights=y * y)
xp.histogram(x, xp.sort(v), density=True)
xp.histogram2d(y[0], v, (2, 3))[0], xp.unravel_index(i, (2, 2)), xp.add.outer(y, v)
xp.maximum.reduce(x, 1)
xp.logaddexp.reduce(x, (0, 2)), xp.subtract.reduce(y), xp.minimum.accumulate(y, 1)
xp.bitwise_or.reduce(i)
xp.mgrid[:2, 1:7:2], xp.ogrid[:3, :2], xp.indices((2, 3)), xp.triu_indices(4, 1), xp.r_[v, 1, v]
xp.c_[v, v]
xp.linalg.qr(y), xp.linalg.qr(y.T, "complete"), xp.linalg.pinv(x), xp.linalg.lstsq(y.T, v, None)
[abs(each) for each in (*xp.linalg.svd(x, False), *xp.linalg.svd(y.T))], xp.linalg.matrix_rank(x)
xp.fft.irfft2(xp.fft.rfft2(x) * v[:3], (4, 5)), abs(xp.fft.fftn(x)), xp.fft.hfft(y + 1j * v, 7)
"""

# z is complex, and so is the stack of matrices w.
COMPLEX = """
xp.sum(z, 0), xp.mean(z), xp.prod(z, 1), xp.cumsum(z, 1), xp.cumprod(z, 0), xp.var(z), xp.std(z, 0)
z @ v, xp.einsum("ij,kj", z, z.conj()), xp.vdot(z, z), xp.take(z, i[0], 1), xp.tril(z), xp.diff(z)
xp.pad(z, 1)
xp.angle(z), xp.round(z, 1), xp.where(b, z, y), xp.convolve(z[0], z[1]), xp.cov(z), xp.any(z)
xp.linalg.norm(z)
xp.linalg.solve(w, z[None]), xp.linalg.det(w), xp.linalg.slogdet(w), xp.linalg.cholesky(w)
xp.linalg.eigvalsh(w)
xp.linalg.qr(z), xp.linalg.pinv(z), xp.linalg.svd(z)[1], xp.fft.ifft(z, 3, 0), xp.fft.irfft(z)
"""

# What NumPy itself passes on to us, when it meets a traced array.
THROUGH_NUMPY = """
np.exp(x) * np.arange(5, dtype="f4") - np.float32(2) ** x, np.maximum(np.ones(5, "f4"), x)
np.amax(x, 0), np.sum(x, 1, None, None, True), np.mean(a=x, axis=0), np.where(x > 0, x, 0)
np.concatenate([y, np.ones((1, 5), "f4")]), np.stack([v, v], 1), np.hstack([v, v])
np.vstack([v, y]), np.atleast_2d(v), np.tile(v, 2), np.sort(x, kind="stable"), np.clip(x, 0, 1)
np.diag(v, 1), np.diag(y), np.trace(m, axis1=1, axis2=2), np.diagonal(x, 1), np.inner(y, v)
np.cross(y[:, :3], v[:3]), np.transpose(x), np.reshape(x, (12, 5)), np.take(x, [0, 2], axis=1)
np.linalg.solve(m[0], y), np.linalg.det(m), np.einsum("ij,j", y, v, optimize=True)
np.zeros_like(x), np.ones_like(x, dtype=int), np.broadcast_to(v, (2, 5)), np.split(x, 2, 1)
x.std(0), x.var(ddof=1), x.prod(1), x.cumsum(2), x.clip(0, 1), x.dot(v), x.flatten(), x.round(1)
x.argmax(1), x.argsort(), (x > 0).any(), x.real, y.trace(), x[:1].squeeze(), x.take([1], 0)
"""


def lines(text):
    return text.strip().splitlines()


def inputs(rng):
    x, y, v, m = (rng.standard_normal(shape, "f4") for shape in [(3, 4, 5), (4, 5), 5, (2, 4, 4)])
    reals = {"x": x, "y": y, "v": v, "m": m / 4 + np.diag(np.array([2, 4, 6, 8], "f4"))}
    return reals, {"i": rng.integers(4, size=(4, 5)), "b": rng.random((4, 5)) < 0.5}


def evaluated(text, xp, *arrays):
    """The results, in one flat list."""

    def flat(value):
        nested = isinstance(value, (tuple, list))
        return [leaf for each in value for leaf in flat(each)] if nested else [value]

    names = {name: value for some in arrays for name, value in some.items()}
    y, m = names["y"], names["m"]
    if re.search(r"\b[zw]\b", text):
        names |= {
            "z": xp.add(y, xp.multiply(xp.flip(y), 1j)),
            "w": xp.add(m, xp.multiply(xp.multiply(m, m), 0.1j)),
        }
    if re.search(r"\bn\b[^=]", text):  # it has NaNs, but no row or column of them
        names["n"] = xp.where(np.eye(4, 5, dtype=bool), np.float32("nan"), y)
    return flat(eval(text, {"xp": xp, "np": np, **names}))
