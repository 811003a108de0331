import subprocess
import sys
from pathlib import Path

from tilestream._kernels import targets

LEVEL = targets.supported()[0]
ROOT = Path(__file__).parents[2]


def python(*arguments, cwd=ROOT, **options):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, cwd=cwd, **options)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout
