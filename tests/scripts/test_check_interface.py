"""scripts/check_interface.py allows a small interface to grow, and nothing else."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/check_interface.py"
pytestmark = pytest.mark.skipif(not SCRIPT.exists(), reason="needs the source tree")

HEADER, PACKAGE, MODULE = "include/rafter/x.h", "python/rafter/__init__.py", "python/rafter/_x.py"
SOURCES = {
    HEADER: """#include <stddef.h>
#define RAFTER_API
#define RAFTER_MOST 6
typedef enum kind { FIRST, SECOND } kind;
typedef struct view { void *data; long shape[RAFTER_MOST]; } view;
typedef struct args { size_t struct_size; int low, high; int reserved; } args;
RAFTER_API int run(const args *given, int count);
""",
    PACKAGE: 'from rafter._x import Box, run\n__all__ = ["Box", "run"]\n',
    MODULE: """def run(x, y, *, scale=1.0): ...
def _helper(z): ...
class Box:
    def open(self, wide=False): ...
""",
}


def check(root, *options):
    command = [sys.executable, SCRIPT, "--root", root, *options]
    return subprocess.run(command, capture_output=True, text=True)


def edited(root, file, old, new):
    for name, text in {**SOURCES, "scripts/empty": ""}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    assert check(root, "--update").returncode == 0
    assert old in SOURCES[file]
    (root / file).write_text(SOURCES[file].replace(old, new))
    return root


@pytest.mark.parametrize(
    "edit",
    [
        (HEADER, "SECOND }", "SECOND, THIRD }"),
        (HEADER, "int reserved;", "int flags; long more;"),
        (HEADER, "int count", "int how_many"),
        (MODULE, "y, *, scale=1.0", "y=0, z=0, *, scale=1.0, out=None"),
        (MODULE, "_helper(z)", "_other()"),
    ],
)
def test_growth_passes(tmp_path, edit):
    assert check(edited(tmp_path, *edit)).returncode == 0


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ((HEADER, "FIRST, ", "FIRST, BETWEEN, "), "SECOND is 1"),
        ((HEADER, "int low, high", "int high, low"), "args.low is int at 8"),
        ((HEADER, "int low,", "float low,"), "args.high is int"),
        ((HEADER, "} view", "int more; } view"), "view has size 56"),
        ((HEADER, "int count", "long count"), "run is int (const args *, int)"),
        ((HEADER, "MOST 6", "MOST 5"), "RAFTER_MOST is 6"),
        ((PACKAGE, '"Box", ', ""), "rafter.Box exists"),
        ((MODULE, "x, y,", "y, x,"), "rafter.run takes x at 0"),
        ((MODULE, "scale=1.0", "scale=2.0"), "defaults scale to 1.0"),
        ((MODULE, "scale=1.0", "scale=1.0, out"), "rafter.run needs out"),
        ((MODULE, "wide=", "broad="), "rafter.Box.open takes wide by name"),
    ],
)
def test_a_break_fails_and_is_not_recorded(tmp_path, edit, words):
    root = edited(tmp_path, *edit)
    for options in ("--update",), ():
        done = check(root, *options)
        assert done.returncode == 1
        assert words in done.stderr
