import subprocess
import sys
from pathlib import Path

LISTING = """
import pytest

class Listing:
    def pytest_collection_finish(self, session):
        for item in session.items:
            print("marks", item.nodeid.partition("::")[0], *(marker.name for marker in item.iter_markers()))

raise SystemExit(pytest.main(["--collect-only", "-qq", "-p", "no:cacheprovider"], plugins=[Listing()]))
"""


def test_the_quick_tier_has_only_gpu_tests_and_one_of_every_file_that_has_any():
    done = subprocess.run(
        [sys.executable, "-c", LISTING], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
    tests = [line.split()[1:] for line in done.stdout.splitlines() if line.startswith("marks ")]
    assert {file for file, *marks in tests if "quick" in marks and "gpu" not in marks} == set()
    with_quick = {file for file, *marks in tests if "quick" in marks}
    assert with_quick
    assert {file for file, *marks in tests if "gpu" in marks} == with_quick
