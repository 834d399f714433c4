import numpy as np

import dpkernels as dk
from dpkernels import language as dl
from tests.support import assert_equal

NAME, DEBUG = "{x}", False


def noted(i, value):
    print(f"{NAME}[{i}] = {value:6.2f}", end=";\n")
    return value


@dk.kernel
def talkative(item, x):
    i = item.get_linear_id()
    print("item", i, sep=": ")
    x[i] = 2 * noted(i, x[i])


def test_lines_come_in_the_order_of_the_work_items(device, capsys):
    x = dk.asarray(np.arange(600) / 4, "f4")
    dk.launch(talkative, (20, 30), x)
    wanted = "".join(f"item: {i}\n{{x}}[{i}] = {i / 4:6.2f};\n" for i in range(600))
    assert capsys.readouterr().out == wanted
    assert_equal(x, np.arange(600) / 2)


@dk.kernel
def of_each_kind(item, x, double, huge, z, label: dl.constexpr):
    print(x[0], double[0], -7, huge, x[0] > 0, None, z, float("-inf"), dl.int8(-3))
    print(label, x.shape, (1, x[1]), dl.load(x, 0, 3), x.dtype)
    print()


def test_values_print_as_in_python(device, capsys):
    x, double = dk.asarray([0.1, 2, np.nan], "f4"), dk.asarray([1 / 3], "f8")
    dk.launch(of_each_kind, 1, x, double, np.uint64(2**64 - 1), 1 - 2j, "größe %d")
    assert capsys.readouterr().out == (
        "0.1 0.3333333333333333 -7 18446744073709551615 True None (1-2j) -inf -3\n"
        "größe %d (3,) (1, 2.0) [0.1, 2.0, nan] float32\n\n"
    )


@dk.kernel
def summing(item, x):
    total = dl.group_sum(item, x[item.get_id(0)])
    if item.get_local_id(0) == 0:
        print(total)


def test_it_prints_at_each_call_under_jit_and_in_checked_builds(device, capsys, monkeypatch):
    step = dk.jit(lambda x: dk.launch(summing, 8, x + 1, local_size=4))
    step(dk.zeros(8)), step(dk.ones(8))
    monkeypatch.setenv("DPKERNELS_DEBUG", "1")
    dk.launch(summing, 8, dk.ones(8), local_size=8)
    assert capsys.readouterr().out.split() == ["4.0", "4.0", "8.0", "8.0", "8.0"]


@dk.kernel
def flooding(item, x, loud: dl.constexpr):
    if loud or DEBUG:
        print(item.get_id(0))
    x[0] = 1


def test_a_flood_is_cut_short_and_a_dead_print_costs_nothing(device, capsys):
    dk.launch(flooding, 10**6, x := dk.zeros(1), True)
    printed = capsys.readouterr()
    assert len(set(printed.out.split())) == 21_845
    assert "flooding printed more than one launch can hold, so only 21,845" in printed.err
    with dk.profile() as profile:
        dk.launch(flooding, 10, x, False)
    assert [event.name for event in profile.events] == ["flooding"]
