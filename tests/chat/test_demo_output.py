"""What `make demo` prints."""

import subprocess
import sys

import pytest
from support.helpers import REPOSITORY


@pytest.mark.slow
def test_no_log_line_breaks_into_a_reply():
    command = [sys.executable, REPOSITORY / "examples/demo.py"]
    shown = subprocess.run(command, capture_output=True, text=True)
    assert (shown.returncode, shown.stderr) == (0, "")
