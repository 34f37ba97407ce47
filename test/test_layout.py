"""Includes point one way."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Each may include those before it. The headers at the top of passes/ are its public face.
LAYERS = [
    "ops/",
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


def layer_of(path):
    return next(i for i, prefix in enumerate(LAYERS) if path.startswith(prefix))


def test_no_file_includes_a_later_layer():
    includes = [
        (str(file.relative_to(ROOT)), header)
        for folder in ("ops", "passes", "runtime", "tools")
        for file in (ROOT / folder).rglob("*.[hc]*")
        if file.suffix in (".h", ".cpp", ".cu")
        for header in re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE)
    ]
    assert len(includes) > 100
    assert [pair for pair in includes if layer_of(pair[1]) > layer_of(pair[0])] == []
