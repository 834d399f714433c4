"""A script in the manner of NumPy's tutorials. `run(np)` yields what it would print."""


def basics(np):
    a = np.arange(15, dtype="int64").reshape(3, 5)
    yield a.shape, a.ndim, a.size, a.itemsize, isinstance(a, np.ndarray), a.dtype.name, len(a)
    yield np.array([(1.5, 2, 3), (4, 5, 6)]), np.array([[1, 2], [3, 4]], dtype=complex)
    yield np.ones((2, 3), dtype=np.int16), np.arange(0, 2, 0.3), np.linspace(0, 2 * np.pi, 9)
    b = np.array([20, 30, 40, 50])
    yield b - np.arange(4), b**2, 10 * np.sin(b), b < 35, a @ a.T, a.dot(a.T), np.exp(b * 0.01j)
    rng = np.random.default_rng(1)
    c = rng.random((2, 3))
    c += np.ones((2, 3), dtype=int)
    yield c, c.sum(), c.min(), a.sum(axis=0), a.min(axis=1), a.cumsum(axis=1), c.std(), c.mean(1)
    d = np.arange(10) ** 3
    d[:6:2] = 1000
    yield (
        d[::-1],
        [int(each) for each in d[:3]],
        d.tolist(),
        f"{c.max():.3f}",
        27 in d,
        round(c.sum()),
    )
    e = np.fromfunction(lambda x, y: 10 * x + y, (5, 4), dtype=int)
    yield e[2, 3], e[0:5, 1], e[-1], e[..., 1], e.ravel(), e.flatten(), e.T, e.reshape(2, -1)
    yield np.vstack((c, c)), np.hstack((c, c)), np.column_stack((b, b)), b[:, np.newaxis]
    yield (
        np.r_[1:4, 0, 4],
        np.hsplit(a, (3, 4)),
        np.concatenate(([1, 2], [3])),
        np.stack([[1], [2]]),
    )
    yield np.unique([11, 11, 12, 13], return_index=True, return_counts=True), np.flip(a, axis=0)
    yield np.unique(np.array([[1, 2], [0, 5], [1, 2]]), axis=0), np.sort(np.array([2, 1, 5]))
    yield a.trace(), a.diagonal(1), b.repeat(2), a.clip(2, 5), c.round(1), a.argmax(), a.prod(0)
    yield (
        np.sum([1, 2]),
        np.mean([[1, 2], [3, 5]], axis=0),
        np.max(range(4)),
        np.dot([1, 2], [3, 4]),
    )
    yield np.eye(2, dtype=int), np.full((2, 2), 7), np.zeros((2, 3), order="F").flags.f_contiguous


def indexing(np):
    a = np.arange(12).reshape(3, 4)
    i, j = np.array([[0, 1], [1, 2]]), np.array([[2, 1], [3, 3]])
    yield a[i, j], a[i, 2], a[:, j], a[[0, 2]], a[a > 4], a[(a > 2) & (a < 11)], np.nonzero(a < 5)
    yield a[np.array([False, True, True]), :], a[np.ix_([0, 2], [1, 3])], np.where(a > 9)
    a[a > 4], a[[0, 1], [1, 0]] = 0, [7, 8]
    np.add.at(a, ([0, 0], [1, 1]), 1)
    np.fill_diagonal(a, 9)
    yield a, np.argwhere(a > 7), np.bincount(a.ravel()), np.bincount([0, 2], [0.5, 1], 4)
    data = np.sin(np.arange(20)).reshape(5, 4)
    yield data[data.argmax(axis=0), range(4)], np.intersect1d(a, i), np.setdiff1d(a, i)


def fractal(np):
    x, y = np.meshgrid(np.linspace(-2, 1, 12), np.linspace(-1.1, 1.3, 9))
    c = x + 1j * y
    z, steps = np.zeros_like(c), np.zeros(c.shape, dtype=int)
    for _ in range(6):
        inside = np.abs(z) < 2
        z[inside] = np.square(z[inside]) + c[inside]
        steps[inside] += 1
    yield steps, np.mgrid[0:1:3j, 0:2], np.logspace(0, 2, 3), np.geomspace(1, 8, 4)


def science(np):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(40, 3)) * [3, 1, 0.2]
    centred = points - points.mean(axis=0)
    u, s, vt = np.linalg.svd(centred, full_matrices=False)
    yield np.allclose(u @ np.diag(s) @ vt, centred), s, np.linalg.eigvalsh(np.cov(points.T))
    t = np.linspace(0, 1, 32, endpoint=False)
    signal = np.sin(2 * np.pi * 3 * t) + 0.1 * rng.standard_normal(32)
    yield np.fft.rfftfreq(32, 1 / 32)[np.argmax(np.abs(np.fft.rfft(signal)))], np.median(signal)
    design = np.vstack([t, np.ones(len(t))]).T
    yield np.linalg.lstsq(design, signal, rcond=None)[0], np.polyfit(t, signal, 1)
    yield np.histogram(signal, bins=4), np.convolve(signal, np.ones(3) / 3, mode="valid")
    yield np.cross([1, 0, 0], [0, 1, 0]), np.percentile(signal, [25, 75]), np.array_equal(t, t)


def run(np):
    for part in (basics, indexing, fractal, science):
        yield from part(np)
