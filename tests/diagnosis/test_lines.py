"""Which line of a stack of calls is taken for the user's."""

import subprocess
import sys
from pathlib import Path

import jax

SCRIPT = """
import haiku
import jax
from halfstep.diagnosis import lines

calls = [(jax.numpy.__file__, 1), (lines.__file__, 1), (__file__, 2)]
print(lines.first_of_users(calls).place)
"""


def test_a_framework_that_is_installed_beside_the_users_script_is_not_the_users(tmp_path):
    (tmp_path / "jax").symlink_to(Path(jax.__file__).parent)
    (tmp_path / "haiku").mkdir()  # What an uninstalled package may leave. It can be imported.
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    result = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, check=True, timeout=120
    )
    assert result.stdout == "train.py:2\n"
