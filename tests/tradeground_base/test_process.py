import subprocess
import sys
from importlib.util import find_spec

import pytest


@pytest.mark.skipif(not find_spec("triton"), reason="triton is not installed")
def test_exit_is_silent_after_importing_triton():
    program = "import triton, tradeground_base.process; tradeground_base.process.raise_gc_threshold()"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stderr == b""
