import os
import subprocess
import sys

from tests.builders import REPOSITORY_ROOT

KERNEL_SOURCE = """
from operations.scaling import scale_value
import tradeground_base.jit

@tradeground_base.jit.jit_kernel
def apply_scale(value):
    return scale_value(value)

print(apply_scale(1.0), sum(apply_scale.stats.cache_hits.values()))
"""
SCALING_SOURCE = """
from arithmetic.products import multiply_value
import tradeground_base.jit

@tradeground_base.jit.jitable
def scale_value(value):
    return multiply_value(value)
"""
PRODUCTS_SOURCE = """
from constants import OFFSET
import tradeground_base.jit

@tradeground_base.jit.jitable
def multiply_value(value):
    return value * {factor} + OFFSET
"""


def test_editing_an_inlined_function_or_constant_invalidates_the_kernel_cache(tmp_path):
    def run_kernel(factor, offset):
        (tmp_path / "arithmetic/products.py").write_text(PRODUCTS_SOURCE.format(factor=factor))
        (tmp_path / "constants.py").write_text(f"OFFSET = {offset}")
        environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
        return subprocess.check_output([sys.executable, tmp_path / "main.py"], env=environment, text=True).split()

    (tmp_path / "operations").mkdir()
    (tmp_path / "arithmetic").mkdir()
    (tmp_path / "operations/scaling.py").write_text(SCALING_SOURCE)
    (tmp_path / "main.py").write_text(KERNEL_SOURCE)
    assert run_kernel(factor=2, offset=0) == ["2.0", "0"]
    assert run_kernel(factor=2, offset=0) == ["2.0", "1"]
    assert run_kernel(factor=30, offset=0) == ["30.0", "0"]
    assert run_kernel(factor=30, offset=100) == ["130.0", "0"]
