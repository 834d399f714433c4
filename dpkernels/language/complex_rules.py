"""The derivatives that differ where an expression holds complex numbers.

As in JAX, a cotangent g acts on a tangent t as Re(g t). So a holomorphic function's gradient is
g f'(z), with no conjugate. A real value's cotangent may be complex, and only its real part counts.
"""

from collections.abc import Callable

from dpkernels.language.types import Lanes

Derivative = Callable[..., tuple]  # as `Primitive.derivative`


def _turned(f: Lanes, change: Lanes, unit: Lanes, z: Lanes) -> tuple:
    """The part of a change that is at right angles to `unit`, over the length of z."""
    across = change - unit * f("real", f("conjugate", unit) * change)
    return (f("where", z == 0, 0, across) / f("where", z == 0, 1, f("absolute", z)),)


_BOTH: dict[str, Derivative] = {
    "real": lambda f, g, y, z: (f("real", g),),
    "conjugate": lambda f, g, y, z: (f("conjugate", g),),
    "tanh": lambda f, g, y, z: (g * ((1 - y) * (1 + y)),),
    "arcsinh": lambda f, g, y, z: (g / f("sqrt", 1 + z * z),),
}
GRADIENTS: dict[str, Derivative] = {
    **_BOTH,
    "imag": lambda f, g, y, z: (f("_complex", 0, -f("real", g)),),
    "absolute": lambda f, g, y, z: (f("real", g) * f("conjugate", f("sign", z)),),
    "sign": lambda f, g, y, z: _turned(f, g, f("conjugate", y), z),
    "_complex": lambda f, g, y, a, b: (f("real", g), -f("imag", g)),
}
TANGENTS: dict[str, Derivative] = {
    **_BOTH,
    "imag": lambda f, t, y, z: (f("imag", t),),
    "absolute": lambda f, t, y, z: (f("real", f("conjugate", f("sign", z)) * t),),
    "sign": lambda f, t, y, z: _turned(f, t, y, z),
    "_complex": lambda f, t, y, a, b: (f("_complex", t, 0), f("_complex", 0, t)),
}
