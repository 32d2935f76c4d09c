import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_gpu_test_file_has_a_quick_test():
    """A file that cannot be imported here for want of a library is listed as skipped, and so passes."""
    arguments = ["tests/gpu", "-m", "quick", "--collect-only", "-q", "-p", "no:cacheprovider"]
    listing = subprocess.run([sys.executable, "-m", "pytest", *arguments], cwd=ROOT, capture_output=True, text=True)
    assert listing.returncode == 0, listing.stdout
    files = [path.relative_to(ROOT).as_posix() for path in ROOT.glob("tests/gpu/**/test_*.py")]
    assert files
    assert [file for file in files if f"{file}:" not in listing.stdout] == []
