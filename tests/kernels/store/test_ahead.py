from tests.support import host_only, run_python

pytestmark = host_only

SCRIPT = """
import numpy as np
import dpkernels as dk
from dpkernels.kernels.store import ahead

ahead._KERNELS_PER_PROCESS = 1
x = dk.asarray(np.arange(6, dtype="f4"))
step = dk.jit(lambda x: dk.cumsum(dk.exp(x) + 1) * 2)
found = dk.asnumpy(ahead.with_parallel_compiles(step, x))
assert np.allclose(found, np.cumsum(np.exp(np.arange(6)) + 1) * 2)
"""


def test_kernels_compile_together_and_a_log_is_told(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    first, second = (
        run_python(tmp_path / "script.py", DPKERNELS_CACHE=tmp_path / "cache").stderr for _ in "12"
    )
    assert "kernels, " in first
    assert "at a time" in first
    assert "dpkernels" not in second
