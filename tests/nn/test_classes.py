import numpy as np
import pytest

import dpkernels as dk
from tests.support import assert_close, assert_equal


@pytest.mark.parametrize("classes", [1, 10, 5000])
def test_cross_entropy_is_stable_and_takes_masked_classes(device, rng, classes):
    logits = rng.standard_normal((2, 3, classes), "f4") + np.float32(1e4)
    labels = rng.integers(max(classes - 1, 1), size=(2, 3), dtype="i4")
    logits[..., max(classes - 1, 1) :] = -np.inf
    logarithms = logits - np.logaddexp.reduce(logits.astype("f8"), -1, keepdims=True)
    losses, pullback = dk.vjp(lambda x: dk.nn.cross_entropy(x, labels), logits)
    assert_close(losses, -np.take_along_axis(logarithms, labels[..., None], -1)[..., 0])
    wanted = np.exp(logarithms) - (labels[..., None] == np.arange(classes))
    assert_close(pullback(np.ones((2, 3), "f4"))[0], wanted)


@pytest.mark.parametrize("label", [-1, 4])
def test_a_bad_label_raises_under_jit_too(label):
    logits, labels = dk.zeros((2, 4)), dk.asarray([0, label])
    for call in (dk.nn.cross_entropy, lambda _, labels: dk.nn.one_hot(labels, 4)):
        for function in (call, dk.jit(call)):
            with pytest.raises(IndexError, match=f"labels.*{label}"):
                function(logits, labels)
    with pytest.raises(ValueError, match="a label for each row"):
        dk.nn.cross_entropy(logits, labels[:1])


def test_one_hot():
    assert_equal(dk.nn.one_hot(np.array([[2, 0]]), 3), np.eye(3, dtype="f4")[[[2, 0]],])


def test_dropout_keeps_the_mean_and_its_gradient_has_the_same_mask():
    key, x = dk.random.key(0), dk.ones(40_000)
    kept, pullback = dk.vjp(lambda x: dk.nn.dropout(key, x, 0.2), x)
    assert set(dk.asnumpy(kept)) == {0, 1.25} and abs(dk.asnumpy(kept).mean() - 1) < 0.01
    assert_equal(pullback(x)[0], dk.asnumpy(kept))
    assert_equal(dk.nn.dropout(key, x, 0), 1)
    assert_equal(dk.jit(dk.nn.dropout)(key, x, 1.0), 0)
    with pytest.raises(ValueError, match="from 0 to 1"):
        dk.jit(dk.nn.dropout)(key, x, 1.5)
