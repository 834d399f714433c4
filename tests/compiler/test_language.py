"""The kernel language, on every device."""

import math

import numpy as np
import pytest

import dpkernels as dk
from dpkernels import language as dl
from tests.support import assert_close, assert_equal

UNARY = (
    "sin cos tan asin acos atan sinh cosh tanh asinh atanh exp expm1 log log2 log10 log1p sqrt "
    "erf erfc gamma lgamma floor ceil trunc fabs"
)
BINARY = "atan2 pow hypot copysign fmod"


@dk.kernel
def every_function(item, x, out):
    i = item.get_id(0)
    v = x[i]
    found = (
        math.sin(v), math.cos(v), math.tan(v), math.asin(v), math.acos(v), math.atan(v),
        math.sinh(v), math.cosh(v), math.tanh(v), math.asinh(v), math.atanh(v), math.exp(v),
        math.expm1(v), math.log(v), math.log2(v), math.log10(v), math.log1p(v), math.sqrt(v),
        math.erf(v), math.erfc(v), math.gamma(v), math.lgamma(v), math.floor(v), math.ceil(v),
        math.trunc(v), math.fabs(v),
        math.atan2(v, 0.3), math.pow(v, 0.3), math.hypot(v, 0.3), math.copysign(v, 0.3),
        math.fmod(v, 0.3), np.cbrt(v), v**0.3, v**7, -v % 0.3, -v // 0.3, abs(-v),
        math.acosh(v + 1),
    )  # fmt: skip
    for n in range(len(found)):
        out[i, n] = found[n]


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 2e-5), ("f8", 1e-12)])
def test_math(device, rng, dtype, tolerance):
    x = rng.uniform(0.31, 0.59, 100).astype(dtype)
    wanted = [
        [getattr(math, name)(v) for name in UNARY.split()]
        + [getattr(math, name)(v, 0.3) for name in BINARY.split()]
        + [v ** (1 / 3), v**0.3, v**7, -v % 0.3, -v // 0.3, v, math.acosh(v + 1)]
        for v in x.tolist()
    ]
    out = dk.empty(np.shape(wanted), dtype)
    dk.launch(every_function, 100, dk.asarray(x), out)
    np.testing.assert_allclose(dk.asnumpy(out), wanted, tolerance, tolerance)


@dk.kernel
def awkward(item, x, n, out):
    total = 0
    total += x[0] * 3 / x.shape[0] + max(x[0], 0) * 0.1 + math.pi
    out[0], out[1], out[2] = total, x[0] / x[1], n[0] // n[1]
    out[3], out[4], out[5] = max(x[2], x[0]), max(x[0], x[2]), math.isfinite(x[2])


@pytest.mark.filterwarnings("error")
def test_float32_stays_float32_and_division_by_zero_goes_on(device):
    out = dk.zeros(6)
    dk.launch(awkward, 1, dk.asarray([2, 0, np.nan], "f4"), dk.asarray([7, 0]), out)
    assert_close(out, [2.2 + math.pi, np.inf, 0, np.nan, np.nan, 0])


def test_float64_in_a_float32_kernel_warns_and_is_exact(device):
    @dk.kernel
    def widened(item, x):
        x[0] = (dl.float64(0.1) - x[0]) * 1e9

    x = dk.asarray([0.1], "f4")
    with pytest.warns(dk.PrecisionWarning, match="widened"):
        dk.launch(widened, 1, x)
    assert_close(x, [(0.1 - float(np.float32(0.1))) * 1e9])


@dk.kernel
def positions(item, out):
    i, j, k = item.get_id(0), item.get_id(1), item.get_id(2)
    out[i, j, k, 0], out[i, j, k, 1] = item.get_linear_id(), item.get_range(1)
    for axis in range(3):
        rebuilt = item.get_group_id(axis) * item.get_local_range(axis) + item.get_local_id(axis)
        out[i, j, k, 2 + axis] = rebuilt


@dk.kernel
def places(item, out):
    out[item.get_id(0), item.get_id(1), item.get_id(2)] = item.get_linear_id()


@pytest.mark.parametrize("shape", [(3, 5, 7), (70_001, 1, 2), (1, 70_001, 1)])
def test_without_a_local_size_there_are_only_global_ids(device, shape):
    dk.launch(places, shape, out := dk.zeros(shape, "i8"))
    assert_equal(out, np.arange(out.size).reshape(shape))
    with pytest.raises(ValueError, match=r"local or group ids.* needs local_size"):
        dk.launch(positions, shape, dk.zeros((*shape, 5), "i8"))


@pytest.mark.parametrize(
    ("shape", "local_size"),
    [((3, 5, 7), (3, 1, 7)), ((70_001, 1, 2), (1, 1, 2)), ((256, 6, 2), (128, 3, 1))],
)
def test_ids_and_ranges(device, shape, local_size):
    out = dk.zeros((*shape, 5), "i8")
    dk.launch(positions, shape, out, local_size=local_size)
    wanted = [
        np.arange(math.prod(shape)).reshape(shape),
        np.full(shape, shape[1]),
        *np.indices(shape),
    ]
    assert_equal(out, np.stack(wanted, -1))


@dk.kernel
def tile_norms(item, x, out):
    tile, lane = dl.local_array(64, dl.float32), item.get_local_id(0)
    tile[lane] = x[item.get_id(0)] ** 2
    dl.barrier(item)
    if lane == 0:
        total = 0.0
        for k in range(64):
            total += tile[k]
        out[item.get_group_id(0)] = math.sqrt(total)


def test_local_memory_and_barrier(device, rng):
    x, out = rng.standard_normal((20, 64), "f4"), dk.empty(20)
    dk.launch(tile_norms, x.size, dk.asarray(x.ravel()), out, local_size=(64,))
    assert_close(out, np.linalg.norm(x, axis=1))
    with pytest.raises(ValueError, match="needs local_size"):
        dk.launch(tile_norms, x.size, dk.asarray(x.ravel()), out)


@dk.kernel
def negate_across_a_barrier(item, x, out):
    i = item.get_id(0)
    single, pair = -x[i, 0], dl.load(x, 2 * i, 2) * -1
    out[i, 0] = single + dl.lane_sum(pair)
    dl.barrier(item)
    out[i, 1] = single
    dl.store(out, 4 * i + 2, pair)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_negated_values_survive_a_barrier(device, dtype):
    x, out = np.arange(128, dtype=dtype).reshape(64, 2), dk.empty((64, 4), dtype)
    dk.launch(negate_across_a_barrier, 64, dk.asarray(x), out, local_size=32)
    assert_equal(out[:, 1:], -x[:, [0, 0, 1]])


TILE, OFFSETS = 4, (3, 1, 2)


def shifted(value, by=0.0, times=1):
    return value * times + by


@dk.kernel
def python_idioms(item, x, out):
    tile = dl.local_array((TILE, TILE), x.dtype)
    i, j = item.get_local_id(0), item.get_local_id(1)
    rows, _ = x.shape
    tile[i, j] = x[i][::2][j]
    dl.barrier(item)
    total: float = 0
    for n, step in enumerate((1, 2)):
        total += step * OFFSETS[n]
    for offset in OFFSETS:
        total += offset
    head = dl.lane_sum(dl.load(x, 0, 32, 1, 5))
    out[i, j] = (
        shifted(tile[j, i], times=len(x) // rows + 1) + total + head + int(x.dtype.type(2.5))
    )


def test_python_idioms(device):
    x, out = np.arange(32, dtype="f4").reshape(4, 8), dk.empty((4, 4))
    dk.launch(python_idioms, (4, 4), dk.asarray(x), out, local_size=(4, 4))
    assert_equal(out, 2 * x[:, ::2].T + 11 + 10 + 2)


PRIMES = np.array([[2, 3], [5, 7]], "i2")


def scaled(value, factor=2):
    return value * factor


@dk.kernel
def histogram(item, x, out):
    counts = dl.private_array(4, dl.int32, True)
    for value in x[item.get_id(0)]:
        counts[value] += 1
    for n in range(4):
        out[item.get_id(0), n] = scaled(counts[n]) * PRIMES[n // 2, n % 2]


def test_private_arrays_helpers_and_constant_tables(device, rng):
    x, out = rng.integers(0, 4, (50, 9)), dk.empty((50, 4), "i8")
    dk.launch(histogram, 50, dk.asarray(x), out)
    assert_equal(out, [2 * np.bincount(row, minlength=4) * PRIMES.ravel() for row in x])


@dk.kernel
def atomics(item, x, out, winners):
    value = x[item.get_id(0)]
    dl.atomic_add(out, 0, value)
    dl.atomic_min(out, 1, value)
    dl.atomic_max(out, 2, value)
    dl.atomic_add(out, 3, dl.atomic_exchange(out, 4, value))
    if dl.atomic_compare_exchange(out, 5, 50, value) == 50:
        dl.atomic_add(winners, 0, 1)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8", "u4"])
def test_atomics(device, dtype):
    x, out, winners = (
        np.arange(51, 1051).astype(dtype),
        dk.asarray([0, 70, 0, 0, 0, 50], dtype),
        dk.zeros(1, "i4"),
    )
    dk.launch(atomics, 1000, dk.asarray(x), out, winners)
    found = dk.asnumpy(out)
    assert_equal([*found[:3], found[3] + found[4]], [x.sum(), 51, 1050, x.sum()])
    assert_equal(winners, [1])


@dk.kernel
def exchanges(item, x, out):
    i = item.get_id(0)
    value, size, place = x[i], dl.sub_group_size(item), dl.sub_group_local_id(item)
    number, following = dl.sub_group_id(item), dl.sub_group_shuffle(item, value, (place + 1) % size)
    dl.barrier(item)  # what differs between sub-groups must survive it
    out[0, i], out[1, i], out[2, i], out[3, i] = number, size, dl.sub_group_count(item), following
    out[4, i], out[5, i] = dl.sub_group_sum(item, value), dl.sub_group_max(item, value)
    out[6, i], out[7, i] = dl.sub_group_min(item, value), dl.group_sum(item, value)
    out[8, i], out[9, i] = dl.group_max(item, value), dl.group_min(item, value)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8"])
@pytest.mark.parametrize("group", [1, 24, 100])
def test_group_and_sub_group_operations(device, rng, dtype, group):
    x, out = rng.integers(-99, 99, 2 * group).astype(dtype), dk.empty((10, 2 * group), dtype)
    if dtype[0] == "f":
        x[-1] = np.nan
    dk.launch(exchanges, x.size, dk.asarray(x), out, local_size=group)
    for values, found in zip(np.split(x, 2), np.split(dk.asnumpy(out), 2, axis=1)):
        assert_equal(found[7:].T, [[values.sum(), values.max(), values.min()]] * group)
        assert_equal(found[2], len(set(found[0])))
        for number in set(found[0]):
            own, part = values[found[0] == number], found[:, found[0] == number]
            assert_equal(part[3], np.roll(own, -1))
            assert_equal(
                part[[1, 4, 5, 6]].T, [[own.size, own.sum(), own.max(), own.min()]] * own.size
            )


@pytest.mark.parametrize("lanes", [1, 3, 4, 23])
def test_vectors_at_any_alignment_with_tails(device, rng, lanes):
    @dk.kernel
    def softened(item, x, step, out, extremes):
        start = item.get_id(0) * lanes
        values = dl.load(x, start * step, lanes, step, out.size - start, 1)
        dl.store(
            out, start, dl.where(values > 0, math.sqrt(values), 2 * values), count=out.size - start
        )
        extremes[item.get_id(0)] = dl.lane_sum(values) + dl.lane_max(values) - dl.lane_min(values)

    host, items = rng.standard_normal(301, "f4"), -(-100 // lanes)
    for step in (0, 1, 3):
        out, extremes = dk.zeros(103), dk.empty(items)
        dk.launch(softened, items, dk.asarray(host)[1:], step, out[1:101], extremes)
        x = host[1 + step * np.arange(100)]
        padded = np.pad(x, (0, items * lanes - 100), constant_values=1).reshape(items, lanes)
        assert_close(out, [0, *np.where(x > 0, np.sqrt(abs(x)), 2 * x), 0, 0])
        assert_close(extremes, padded.sum(1) + np.ptp(padded, axis=1))


@dk.kernel
def convert(item, x, out):
    out[item.get_id(0)] = x[item.get_id(0)]


def test_half_precision_is_exact_both_ways(device, rng):
    halves, out = np.arange(2**16, dtype="u2").view("f2"), dk.empty(2**16)
    dk.launch(convert, 2**16, dk.asarray(halves), out)
    assert_equal(out, halves.astype("f4"))
    singles, rounded = rng.standard_normal(5000, "f4"), dk.empty(5000, "f2")
    dk.launch(convert, 5000, dk.asarray(singles), rounded)
    assert_equal(rounded, singles.astype("f2"))


@dk.kernel
def scalars(item, flag, small, big, pair, number, out):
    out[0] = (small if flag else -1) + pair[0] * pair[1] + number * 1j + (big == dl.uint64(-1))


def test_scalar_arguments(device):
    out = dk.empty(1, "c8")
    dk.launch(scalars, 1, True, np.int8(3), np.uint64(2**64 - 1), (2, 0.25), 1 + 2j, out)
    assert_close(out, [2.5 + 1j])


def test_integer_operators_give_pythons_values(device):
    @dk.kernel
    def mixed(item, big, small, x, whole, reals):
        h, three, power, i, width = big[0], small[0], small[1], small[2], small[3]
        whole[0], whole[1], whole[2] = h % 1000, three**power, -(x[0] > 0)
        whole[3], whole[4], whole[5] = three << width, -three >> width, (h + i) // 1000
        whole[6], whole[7], whole[8] = h > -i, big[1] - i, dl.uint8(three) - dl.uint8(power)
        total = 0
        for n in range(2):
            total = total * 31 + big[n]
        whole[9], whole[10], whole[11] = total % 1000, max(h, -i) >> 60, small[big[1] + i - 3]
        reals[0], reals[1], reals[2] = x[0] * 2**-i, 2**-i + 1, h + i

    big, small = dk.asarray(np.array([2**63 + 5, 1], "u8")), dk.asarray(np.array([3, 39, 2, 64]))
    whole, reals, h = dk.zeros(12, "i8"), dk.zeros(3), 2**63 + 5
    dk.launch(mixed, 1, big, small, dk.asarray([8.0], "f4"), whole, reals)
    wanted = [813, 3**39, -1, 0, -1, (h + 2) // 1000, 1, -1, -36, (31 * h + 1) % 2**64 % 1000, 8, 3]
    assert_equal(whole, wanted)
    assert_equal(reals, np.array([2, 1.25, h], "f4"))


def test_a_widened_integer_shifts_up_to_its_own_top_bit(device):
    @dk.kernel
    def widen(item, words, halves, out):
        word, half = words[0], dl.cast(dl.load(halves, 0, 2), dl.int32)
        out[0], out[1], out[2] = word << 31, words[1] * 2**31, words[2] * -(2**31)
        dl.store(out, 3, half << 15)

    out = dk.zeros(5, "i8")
    dk.launch(widen, 1, dk.asarray([3, -5, 7], "i4"), dk.asarray([3, -5], "i2"), out)
    assert_equal(out, [3 * 2**31, -5 * 2**31, -7 * 2**31, 3 * 2**15, -5 * 2**15])


def test_vectors_shift_compare_and_count_as_numpy_does(device):
    @dk.kernel
    def lanes(item, x, counts, limit, out):
        values, by = dl.load(x, 0, 4), dl.load(counts, 0, 4)
        dl.store(out, 0, values << by)
        dl.store(out, 4, values >> by)
        dl.store(out, 8, values < limit)
        dl.store(out, 12, values > -200)
        out[16] = dl.lane_sum(values != 0)

    x, counts = np.array([-128, 5, -7, 100], "i1"), np.array([1, 8, 100, -1], "i1")
    out = dk.zeros(17, "i1")
    dk.launch(lanes, 1, dk.asarray(x), dk.asarray(counts), 256, out)
    assert_equal(out, [0, 0, 0, 0, -64, 0, -1, 0, *[1] * 8, 4])


THIRDS = (1 / 3, 2 / 3)


def perhaps_half(value):
    if value > 0:
        return 0.5
    if value < 0:
        return value


@pytest.mark.filterwarnings("error")
def test_pythons_floats_keep_their_precision_until_they_meet_a_float32(device):
    @dk.kernel
    def precise(item, n, x, tiny, whole, reals):
        i = item.get_id(0)
        whole[0], whole[1], whole[2] = int(n[0] * 0.5), int(n[0] / 1), math.sqrt(n[0] * n[0])
        whole[3], whole[4] = round(THIRDS[i] * 3 * n[0]), n[0] + 0.5 > n[0]
        whole[5], whole[6] = math.isinf(tiny * 1e200), float(n[0]) * perhaps_half(x[0])
        total = 0.0
        for _ in range(1000):
            total += x[0]
        reals[0], reals[1], reals[2] = (1 + tiny) - 1, total, x[0] == 0.1
        reals[3], reals[4] = (x[0] + tiny) - x[0], (x[0], 0.25)[i + 1]
        reals[5] = dl.lane_sum(dl.where(dl.load(x, 0, 2) > 0, 0.1, tiny) + dl.full(2, 0.25))

    whole, reals, tenth = dk.zeros(7, "i8"), dk.zeros(6), np.float32(0.1)
    dk.launch(
        precise, 1, dk.asarray([246913578]), dk.asarray([0.1, 0.1], "f4"), 1e-12, whole, reals
    )
    assert_equal(whole[:6], [123456789, 246913578, 246913578, 246913578, 1, 0])
    in_float32 = np.float32(246913578) * np.float32(0.5)  # since that result may be a float32
    assert int(dk.asnumpy(whole)[6]) == in_float32
    running = np.cumsum(np.full(1000, tenth))[-1]
    assert_equal(reals, np.array([(1 + 1e-12) - 1, running, 1, 0, 0.25, 0.7], "f4"))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_loop_with_a_constant_step_rounds_at_each_turn(device, dtype):
    @dk.kernel
    def repeated(item, x, turns):
        up, down, product, step, factor = x[0], x[0], x[1], x[0], x[1]
        for _ in range(turns):
            up, down, product = up + step, down - step, product * factor
        x[0], x[1], x[2] = up, down, product

    start = np.array([0.1, 1.001, 0], dtype)
    dk.launch(repeated, 1, x := dk.asarray(start), 999)
    steps, factors = np.full(1000, start[0]), np.full(1000, start[1])
    wanted = [np.add.accumulate(steps), np.subtract.accumulate(steps), np.cumprod(factors)]
    assert_equal(x, [each[-1] for each in wanted])


def test_what_one_member_writes_is_read_after_the_barrier(device):
    @dk.kernel(checked=False)
    def announce(item, x, out):
        news = dl.local_array(1, np.int64)
        if item.get_local_id(0) == 0:
            news[0] = dl.atomic_add(x, item.get_group_id(0), 1)
        dl.barrier(item)
        out[item.get_id(0)] = news[0]

    dk.launch(announce, 512, dk.asarray([5, 7]), out := dk.zeros(512, "i8"), local_size=256)
    assert_equal(out, np.repeat([5, 7], 256))


def test_a_mask_keeps_the_copies_of_a_sign(device):
    @dk.kernel
    def masked(item, x):
        x[item.get_id(0)] = x[item.get_id(0)] >> 60 & 0xFFFF

    wanted = np.array([-(2**63), -1, 2**62, -(2**61)])
    dk.launch(masked, 4, x := dk.asarray(wanted))
    assert_equal(x, wanted >> 60 & 0xFFFF)


def test_float64_is_rounded_to_float16_once(device, rng):
    @dk.kernel
    def narrowed(item, x, by_index, by_vector):
        at = 4 * item.get_id(0)
        dl.store(by_vector, at, dl.load(x, at, 4))
        for n in range(at, at + 4):
            by_index[n] = x[n]

    halves = rng.integers(0x7BFF, size=1000, dtype="u2")
    ties = (halves.view("f2").astype("f8") + (halves + 1).view("f2")) / 2
    x = np.r_[
        np.outer([1 + 1e-12, 1 - 1e-12, 1, -1 - 1e-12], ties).ravel(), 1e300, 1e-300, np.nan, 0
    ]
    outs = dk.empty(x.size, "f2"), dk.empty(x.size, "f2")
    dk.launch(narrowed, x.size // 4, dk.asarray(x), *outs)
    with np.errstate(over="ignore"):
        for found in (*outs, dk.astype(x, "f2"), dk.positive(x, out=dk.empty(x.size, "f2"))):
            assert_equal(found, x.astype("f2"))
