"""The quick run. `tools/run fuzz` is the long one."""

import subprocess
import sys
from pathlib import Path

import pytest

from differential.checks import check, load_libraries
from differential.faults import FAULTS

TESTS = Path(__file__).parents[1]
ONCE_FAILED = sorted(TESTS.glob("differential/once_failed/*.txt"))


def test_random_programs_keep_their_answers():
    command = [sys.executable, "-m", "differential.campaign", "--programs", "300"]
    result = subprocess.run(command, cwd=TESTS, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("fired in") >= 20
    assert all(
        f"{each} " in result.stdout
        for each in (
            "int8",
            "bfloat16",
            "torch.export",
            "torch.compile",
            "expose_features",
            "drop_masks",
        )
    )


@pytest.mark.parametrize("file", ONCE_FAILED, ids=lambda file: file.stem)
def test_program_that_once_failed(file):
    load_libraries()
    assert "specialize" in check(file.read_text(), seed=int(file.stem))[0]


def test_each_planted_fault_still_fits_its_file():
    for fault in FAULTS:
        assert (TESTS.parent / fault.file).read_text().count(fault.right) == 1, fault
