"""Includes point one way."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Each may include those before it. The headers at the top of passes/ are its public face.
LAYERS = [
    "ops/",
    *(f"ops/rows/{name}" for name in ("ir/", "import/", "optimize/", "cpu/", "")),
    "passes/report.h",
    *(
        f"passes/{name}/"
        for name in ("ir", "rules", "analysis", "specializer", "fusions", "cleanup", "module")
    ),
    "passes/",
    "runtime/",
    "tools/",
    "test/",
]
INCLUDES = [
    (str(file.relative_to(ROOT)), header)
    for folder in ("ops", "passes", "runtime", "tools")
    for file in (ROOT / folder).rglob("*.[hc]*")
    if file.suffix in (".h", ".cpp", ".cu")
    for header in re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE)
]


def layer_of(path):
    return LAYERS.index(max((each for each in LAYERS if path.startswith(each)), key=len))


def test_no_file_includes_a_later_layer():
    assert len(INCLUDES) > 100
    assert [pair for pair in INCLUDES if layer_of(pair[1]) > layer_of(pair[0])] == []


def test_no_folders_of_ops_include_each_other():
    folders = TopologicalSorter()
    for file, header in INCLUDES:
        if file.startswith("ops/") and Path(file).parent != Path(header).parent:
            folders.add(Path(file).parent, Path(header).parent)
    assert len(list(folders.static_order())) > 10


def test_only_the_schedule_of_a_row_program_knows_the_processor():
    portable = tuple(f"ops/rows/{name}/" for name in ("ir", "import", "optimize"))
    headers = {header for file, header in INCLUDES if file.startswith(portable)}
    assert "ops/rows/ir/program.h" in headers
    assert [header for header in headers if "/cpu/" in header] == []
