"""FBGEMM's formats of a row. A code q means q * scale + bias. Earlier columns have lower bits.

In the "fused" layout a row is its codes, then its scale and bias: float32 for 8 bits, else float16.
In the "serving" layout both are float16, and come first. Rows of 16 or 32 bits are plain floats.
"""

import operator
from typing import NamedTuple

import numpy as np

from dpkernels.plumbing.choices import choice


class RowFormat(NamedTuple):
    bits: int
    layout: str = "fused"
    alignment: int = 1  # each row is padded to a multiple of these bytes

    @staticmethod
    def checked(caller: str, bits: int, layout: str = "fused", alignment: int = 1) -> "RowFormat":
        if bits not in (8, 4, 2):
            raise ValueError(f"{caller}: rows are quantised to 8, 4 or 2 bits, got bits={bits}")
        layout = choice(caller, "layout", layout, ("fused", "serving"))
        return RowFormat(int(bits), layout, checked_alignment(caller, alignment))

    @property
    def scale_type(self) -> np.dtype:
        return np.dtype(np.float32 if (self.bits, self.layout) == (8, "fused") else np.float16)

    @property
    def header(self) -> int:
        """The bytes of the scale and the bias."""
        return 2 * self.scale_type.itemsize * (self.bits <= 8)

    def code_bytes(self, width: int) -> int:
        return -(-width * self.bits // 8)

    def row_bytes(self, width: int) -> int:
        return -(-(self.code_bytes(width) + self.header) // self.alignment) * self.alignment

    def places(self, width: int) -> tuple[int, int]:
        """Where in a row its codes start, and where its scale does."""
        return (0, self.code_bytes(width)) if self.layout == "fused" else (self.header, 0)

    def width_of(self, caller: str, shape: tuple[int, ...], width: int | None) -> int:
        """Of a matrix of such rows. Padding hides it, so that padded rows need it given."""
        if width is None and self.alignment > 1:
            raise ValueError(f"{caller}: rows that are padded by row_alignment need their width")
        if width is None and len(shape) == 2:
            width = (shape[1] - self.header) * 8 // self.bits
        if width is None or width < 1 or shape[1:] != (self.row_bytes(width),):
            raise ValueError(
                f"{caller}: shape {shape} is not that of {self.bits}-bit rows of width {width} in "
                f"the {self.layout} layout"
            )
        return operator.index(width)

    def decoded(self, rows: np.ndarray, width: int) -> np.ndarray:
        """The values in float64, by NumPy."""
        first, scales = self.places(width)
        codes = rows[:, first : first + self.code_bytes(width)]
        if self.bits > 8:
            return codes.copy().view(f"f{self.bits // 8}").astype(float)
        scale, bias = rows[:, scales : scales + self.header].copy().view(self.scale_type).T
        codes = np.dstack([codes >> at & 2**self.bits - 1 for at in range(0, 8, self.bits)])
        codes = codes.reshape(len(rows), -1)[:, :width]
        return codes * scale[:, None].astype(float) + bias[:, None]


def checked_alignment(caller: str, alignment: int) -> int:
    if (size := operator.index(alignment)) < 1 or size & size - 1:
        raise ValueError(f"{caller}: row_alignment must be a power of two, got {alignment}")
    return size
