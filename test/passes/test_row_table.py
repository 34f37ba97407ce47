"""Each row of the op table, in the steps of each instruction set and in the evaluator."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from row_table.cases import APPROXIMATE, CASES, NOT_CALLED
from row_table.runner import answered, can_be_saved, is_close, rewrite

OPS = sorted({case.op for case in CASES})
FLAGS = {
    "portable": set(),
    "avx2": {"avx2", "fma"},
    "avx512": {"avx512f", "avx512bw", "avx512vl", "avx512dq"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("row_table")


@pytest.fixture(scope="module")
def reports(folder):
    """Rewrites each case once, into the folder."""
    found = {}
    for index, case in enumerate(CASES):
        module, found[case] = rewrite(case)
        if can_be_saved(case):
            module.save(folder / f"{index}.pt")
    return found


def test_each_row_has_a_case():
    assert sorted(torch.ops.recfuse_tools.row_ops()) == sorted(OPS + APPROXIMATE)
    assert set(NOT_CALLED) <= set(OPS)


@pytest.mark.parametrize("op", OPS)
def test_op_is_inside_a_program(reports, op):
    for case in (each for each in CASES if each.op == op):
        in_place = op.split("::")[1] + "_(" in case.spelling
        name, report = op + "_" * in_place, reports[case]
        assert report["programs"], case
        left = {re.sub(r"_\d+$", "", node) for node in report["fast_path"]}
        assert name not in left, f"{case} is left outside"
        if op not in NOT_CALLED:
            assert name in re.findall(r"\w+::\w+", "\n".join(report["programs"])), str(case)


def serve_all(folder, **variables):
    result = subprocess.run(
        [sys.executable, "-m", "row_table.runner", folder],
        cwd=Path(__file__).parents[1],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.usefixtures("reports")
@pytest.mark.parametrize("simd", FLAGS)
def test_steps_answer_as_eager_does(folder, simd):
    if not FLAGS[simd] <= set(Path("/proc/cpuinfo").read_text().split()):
        pytest.skip(f"this processor lacks {simd}")
    output = serve_all(folder, RECFUSE_SIMD=simd, RECFUSE_ROWS="")
    assert f"{len(CASES)} cases passed with {simd}" in output


@pytest.mark.usefixtures("reports")
def test_evaluator_answers_as_eager_does(folder):
    assert f"{len(CASES)} cases passed" in serve_all(folder, RECFUSE_ROWS="evaluate")


def test_tolerance_tells_the_two_gelus_apart():
    """At each width of the cases' own requests, even in one row."""
    exact, by_tanh = (
        {sizes: answer for sizes, _, answer in answered(case)}
        for case in CASES
        if case.op == "aten::gelu" and not case.history and "gelu(x" in case.spelling
    )
    assert not any(map(is_close, exact[1, None], by_tanh[1, None]))
