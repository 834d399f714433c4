import pickle
import sys

import pytest

import dpkernels as dk
from dpkernels import language as dl
from dpkernels.kernels.autotuning import trials
from dpkernels.kernels.store import cache
from tests.support import assert_equal


@pytest.fixture(autouse=True)
def tunings(monkeypatch, tmp_path):
    """Each tuning's times. Rankings go to a folder of their own, and kernels to the usual one."""
    found, timed = [], trials.timed
    monkeypatch.setattr(trials, "timed", lambda *a: found.append(timed(*a)) or found[-1])
    monkeypatch.setattr(cache, "_ranking_path", lambda key: tmp_path / key)
    return found


def add_rows(item, x, out, step, width: dl.constexpr, waste=0):
    start = item.get_id(0) * width
    for i in range(start, min(start + width, out.size)):
        value = x[i] + step
        for _ in range(waste):
            value = max(value, x[i] - abs(value))
        out[i] += value


CONFIGS = [{"width": 1, "waste": 10**5}, {"width": 4}, {"width": 2, "waste": 10**5}]


def rows(given):
    return -(-given["out"].size // given["width"])


def test_it_chooses_once_for_each_key_and_remembers_on_disk(device, tunings, tmp_path):
    tuned, x = dk.autotune(CONFIGS, key="out")(add_rows), dk.ones(64)
    for kernel, size, count in [
        (tuned, 64, 1),
        (tuned, 64, 1),
        (tuned, 30, 2),
        (tuned, 0, 2),
        (dk.autotune(CONFIGS, key="out")(dk.kernel(add_rows)), 64, 2),
        (dk.autotune(CONFIGS[:2], key="out")(add_rows), 64, 3),
    ]:
        dk.launch(kernel, rows, x, out := dk.ones(size), step=1.0)
        assert_equal(out, [3] * size)
        assert len(tunings) == count and kernel.best_config == {"width": 4}
    for path in tmp_path.iterdir():
        path.write_text("[0, 0, 7]")
    dk.launch(pickle.loads(pickle.dumps(tuned)), rows, x, dk.ones(64), 1.0)
    assert len(tunings) == 4


def append(item, count, same_count, out, size: dl.constexpr):
    out[same_count[0]] = size // size + out[0]
    count[0] += 1
    print("appended")


def test_trials_leave_arrays_alone_and_start_from_their_values(device, capsys, monkeypatch):
    monkeypatch.setenv("DPKERNELS_DEBUG", "1")  # a second append would be out of bounds
    tuned = dk.autotune([{"size": 1}, {"size": 2}])(append)
    count, whole = dk.ones(1, "i8"), dk.asarray([7, 1, 7, 2], "f4")
    dk.launch(tuned, 1, count, count, whole[::-2])
    assert_equal(whole, [7, 3, 7, 2])
    assert_equal(count, [2])
    assert capsys.readouterr().out == "appended\n"


def group_sums(item, x, out, room: dl.constexpr):
    shared = dl.local_array(room, dl.float32)
    shared[item.get_local_id(0)] = x[item.get_id(0)]
    dl.barrier(item)
    out[item.get_id(0)] = shared[item.get_local_range(0) - 1 - item.get_local_id(0)]


def test_configs_that_do_not_fit_are_passed_over(device, tunings):
    unfit = [{"room": 2**20, "local_size": 2}, {"room": 8, "local_size": 7}]
    tuned = dk.autotune([*unfit, *({"room": 8, "local_size": n} for n in (4, 3))])(group_sums)
    for size, chosen in [(8, 4), (9, 3)]:
        dk.launch(tuned, size, dk.ones(size), out := dk.zeros(size))
        assert_equal(out, [1] * size)
        assert tuned.best_config["local_size"] == chosen
    assert [list(each) for each in tunings] == [[2]]
    with pytest.raises(ValueError, match=r"(?s)no config can run.*local memory.*must divide"):
        dk.launch(dk.autotune(unfit)(group_sums), 8, dk.ones(8), dk.zeros(8))


def test_under_jit_the_first_call_tunes_and_later_ones_only_launch(device, tunings):
    tuned = dk.autotune(CONFIGS)(add_rows)

    @dk.jit
    def step(x, out, by):
        dk.launch(tuned, rows, 2 * x, out, by)
        dk.launch(tuned, rows, x, out, by + 1)
        return out + 1

    x, out = dk.ones(64), dk.zeros(64)
    results = [dk.asnumpy(step(x, out, by))[0] for by in (1.0, 2.0, 3.0)]
    assert results == [7, 15, 25] and len(tunings) == 1 and tuned.best_config == {"width": 4}


def test_bad_descriptions(device):
    tuned, x = dk.autotune(CONFIGS)(add_rows), dk.ones(4)
    for attempt, error, message in [
        (lambda: dk.autotune(add_rows), TypeError, "expected one or more dicts"),
        (lambda: dk.autotune([]), TypeError, "expected one or more dicts"),
        (lambda: dk.autotune([{"size": 1}])(add_rows), ValueError, "has no parameter size"),
        (lambda: dk.autotune(CONFIGS, ["y"])(add_rows), ValueError, "has no parameter y"),
        (lambda: dk.autotune(CONFIGS, "width")(add_rows), ValueError, "both in the key and"),
        (lambda: dk.autotune([{"width": 1}, {}])(add_rows), ValueError, "lacks width"),
        (lambda: dk.launch(tuned, 1, x, x, 1.0, 4), TypeError, "autotune chooses width"),
        (lambda: dk.launch(tuned, 1, x, x), TypeError, "and no step"),
    ]:
        with pytest.raises(error, match=message):
            attempt()


def test_no_built_in_op_depends_on_a_timing():
    modules = [module for name, module in sys.modules.items() if name.startswith("dpkernels.")]
    users = [each.__name__ for each in modules if "autotune" in vars(each)]
    assert users == ["dpkernels.kernels.autotuning.tuned"]
