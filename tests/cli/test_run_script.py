import subprocess
from pathlib import Path

import pytest
from command import COMMAND

SCRIPT = Path(__file__).parents[2] / "scripts/run.sh"

# It stands in for the slow steps, one of which breaks. Only the report is real.
STAND_IN = """#!/bin/sh
case "$*" in
  report*) exec "{command}" "$@" ;;
  "{broken}"*) exit 1 ;;
  bench*) echo '{{"command": "bench", "format_version": 1}}' > "$4" ;;
esac
"""


@pytest.mark.skipif(not SCRIPT.is_file(), reason="the script is in the source tree only")
@pytest.mark.parametrize("broken", ["nothing", "check", "probe", "bench attention", "bench"])
def test_the_report_is_written_whatever_breaks_before_it(tmp_path, broken):
    command = tmp_path / "rafter"
    command.write_text(STAND_IN.format(command=COMMAND, broken=broken))
    command.chmod(0o755)
    done = subprocess.run([SCRIPT, command, tmp_path], capture_output=True, text=True, check=False)
    assert (tmp_path / "report/report.html").is_file()
    assert done.returncode == (broken != "nothing")
    assert (f"FAILED: rafter {broken}" in done.stderr) == (broken != "nothing")
