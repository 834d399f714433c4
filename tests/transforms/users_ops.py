"""One op of a user's, with as few rules as it may have, and with all of them."""

import itertools

import dpkernels as dk

NUMBERS = itertools.count()


@dk.kernel
def scaled_product(item, a, b, scale, out):
    at = item.get_id(0)
    out[at] = a[at] * b[at] * scale


def launched(a, b, scale):
    out = dk.empty(a.shape, a.dtype, dk.device_of(a))
    dk.launch(scaled_product, len(a), dk.copy(a), dk.copy(b), scale, out)
    return out


def new_op(vjp=None, jvp=None, batch=None):
    @dk.custom_op(f"rules::product{next(NUMBERS)}")
    def product(a: dk.Array, b: dk.Array, scale: float = 2.0) -> dk.Array:
        return launched(a, b, scale)

    for register, rule in zip(("vjp", "jvp", "batch"), (vjp, jvp, batch)):
        if rule:
            getattr(product, f"register_{register}")(rule)
    return product


def by(multiply):
    return lambda grad, out, a, b, scale: (multiply(grad, b, scale), multiply(grad, a, scale), None)


GRADIENTS = {
    "ops": by(lambda x, y, scale: x * y * scale),
    "an op with no rule": by(new_op()),
    "a bare launch": by(launched),
}


def tangent(tangents, out, a, b, scale):
    assert tangents[2] is None
    return (tangents[0] * b + a * tangents[1]) * scale


def in_one_launch(size, batched, a, b, scale):
    shape = (size, a.shape[-1])
    a, b = (dk.reshape(dk.broadcast_to(x, shape), -1) for x in (a, b))
    return dk.reshape(COMPLETE(a, b, scale), shape)


COMPLETE = new_op(GRADIENTS["ops"], tangent, in_one_launch)


OPS = {**{name: new_op(rule) for name, rule in GRADIENTS.items()}, "all rules": COMPLETE}
