"""The tool that keeps includes pointing one way."""

import subprocess
import sys

import pytest

import check_includes

pytestmark = pytest.mark.own_pool

HEADERS = {
    "include/tutti/error.h": "#include <string>",
    "include/tutti/tutti.h": "#include <c10/core/Device.h>",
    "include/tutti/all.h": '#include "tutti/tutti.h"',
    "src/ir/node.h": '#include "tutti/error.h"',
    "src/plan/plan.h": '#include "ir/node.h"',
    "src/runtime/pool.h": '#include <ATen/ATen.h>\n#include "plan/plan.h"\n#include "tutti/all.h"',
}


def check(root, files):
    for name, text in (HEADERS | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return subprocess.run([sys.executable, check_includes.__file__, root], capture_output=True, text=True)


def test_includes_of_the_same_and_earlier_layers_pass(tmp_path):
    result = check(tmp_path, {"src/plan/plan.cpp": '#include "plan.h"\n// #include "runtime/pool.h"'})
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("file", "include", "reason"),
    [
        ("src/ir/a.cpp", '"plan/plan.h"', "src/plan comes after src/ir"),
        ("src/ir/a.cpp", "<plan/plan.h>", "src/plan comes after src/ir"),
        ("src/ir/deep/a.h", '"../../plan/plan.h"', "src/plan comes after src/ir"),
        ("include/tutti/a.h", '"ir/node.h"', "src/ir comes after include/tutti"),
        ("src/plan/a.cpp", "<c10/util/irange.h>", "src/plan must not use LibTorch"),
        ("src/plan/a.cpp", '"tutti/all.h"', "it brings in LibTorch, which src/plan must not use"),
    ],
)
def test_a_wrong_include_is_named_with_its_line(tmp_path, file, include, reason):
    result = check(tmp_path, {file: f"#include <vector>\n#include {include}\n"})
    assert (result.returncode, result.stderr) == (1, f"{file}:2: includes {include[1:-1]}, but {reason}.\n")


def test_a_folder_outside_the_order_is_refused(tmp_path):
    result = check(tmp_path, {"src/util/a.h": ""})
    assert result.returncode == 1
    assert result.stderr.startswith("src/util/a.h: is in no layer")
