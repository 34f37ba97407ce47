"""recfuse outside the checkout: the wheel, the CMake package, and hosts that only load it."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import fbgemm_gpu
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.inference.modules import quantize_inference_model, shard_quant_model

import recfuse
from recfuse_command import native_root
from support.command import command
from support.rewriting import as_module
from tools.models.workloads import Towers, export, towers_request

ROOT = Path(__file__).parents[2]
FBGEMM = [
    Path(torch.__file__).parent / "lib" / "libtorch.so",
    *(
        Path(fbgemm_gpu.__file__).with_name(f"fbgemm_gpu_{name}.so")
        for name in ("py", "tbe_inference", "tbe_utils", "tbe_common", "tbe_cache")
    ),
]


def call(*arguments, **options):
    result = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder with prefix/, from cmake --install, and the hosts built against it."""
    folder = tmp_path_factory.mktemp("installed")
    call("cmake", "--install", native_root(), "--prefix", folder / "prefix")
    call(
        "cmake",
        "-S",
        Path(__file__).parent,
        "-B",
        folder,
        "-G",
        "Ninja",
        f"-DCMAKE_PREFIX_PATH={folder / 'prefix'}",
    )
    call("cmake", "--build", folder)
    return folder


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A model that TorchRec sharded over two ranks on the CPU, rewritten, and cases for a host."""
    folder = tmp_path_factory.mktemp("served")
    set_propogate_device(True)
    sharded, plan = shard_quant_model(
        quantize_inference_model(Towers(cached=True)),
        world_size=2,
        compute_device="cpu",
        sharding_device="cpu",
    )
    assert {table.ranks[0] for tables in plan.plan.values() for table in tables.values()} == {0, 1}
    model = export(sharded, towers_request(4))
    requests = [towers_request(batch) for batch in (32, 1, 7)]
    samples = [(request,) for request in requests]
    assert "prim::Loop" not in recfuse.explain(model, samples)["fast_path"]
    recfuse.optimize(model, samples).save(folder / "model.pt")
    torch.save([(request, (model(request).detach(),)) for request in requests], folder / "cases.pt")
    return folder / "model.pt", folder / "cases.pt"


def test_without_the_plugin_the_host_fails(installed, served):
    result = subprocess.run(
        [installed / "unaware_host", *served, *FBGEMM], capture_output=True, text=True
    )
    assert re.search(
        r"Unknown (builtin op: recfuse::|type name \S*recfuse\.Weights)", result.stderr
    )


@pytest.mark.parametrize("way", ["linked", "dlopen first", "dlopen last"])
def test_host_serves_a_rewritten_model(installed, served, way):
    plugin = installed / "prefix" / "lib" / "librecfuse.so"
    libraries = {"dlopen first": [plugin, *FBGEMM], "dlopen last": [*FBGEMM, plugin]}.get(
        way, FBGEMM
    )
    host = installed / ("linked_host" if way == "linked" else "unaware_host")
    assert call(host, *served, *libraries) == "60 right answers\n"


def call_as_deployed(installed, deploy, *host_arguments):
    """Starts the host with just what the command prints."""
    variables = call(native_root() / "bin" / "recfuse", "deploy", *deploy).replace("\n", " ")
    return call(
        "env",
        "-i",
        "sh",
        "-c",
        f'{variables} "$@"',
        "-",
        installed / "unaware_host",
        *host_arguments,
    )


def test_printed_variables_serve_a_sharded_model(installed, served):
    assert call_as_deployed(installed, served[:1], *served) == "60 right answers\n"


@pytest.mark.parametrize(("name", "packs"), [("dlrm_int8", "--no-packed"), ("mmoe", "--packed")])
def test_printed_variables_serve_a_triton_folder(installed, workload_file, tmp_path, name, packs):
    path = workload_file(name)
    model, requests = torch.jit.load(path), path.with_suffix(".requests.pt")
    recfuse.optimize(model, requests).save(tmp_path / "fast.pt")
    with torch.no_grad():
        cases = [(each[0], tuple(tree_leaves(model(*each)))) for each in torch.load(requests)]
    command("deploy", tmp_path / "fast.pt", "--inputs", requests, "--triton", tmp_path, packs)
    if packs == "--packed":
        pack = runpy.run_path(str(tmp_path / "pack.py"))["pack"]
        cases = [
            (tree_map(torch.from_numpy, pack(tree_map(torch.Tensor.numpy, inputs))), answers)
            for inputs, answers in cases
        ]
    torch.save(cases, tmp_path / "cases.pt")
    served = tmp_path / "1" / "model.pt", tmp_path / "cases.pt"
    printed = call_as_deployed(installed, [tmp_path / "fast.pt"], *served)
    assert printed == f"{20 * len(cases)} right answers\n"


def iterates(self, fields: dict[str, torch.Tensor]):
    return torch.cat(fields.values())


def test_host_is_as_strict_as_triton(installed, tmp_path):
    request = {key: torch.rand(2) for key in ("user", "item", "city", "hour")}
    as_module(iterates).save(tmp_path / "model.pt")
    torch.save([(request,)], tmp_path / "requests.pt")
    torch.save([(request, (torch.cat(list(request.values())),))], tmp_path / "cases.pt")
    command(
        "deploy", tmp_path / "model.pt", "--inputs", tmp_path / "requests.pt", "--triton", tmp_path
    )
    for model, right in ((tmp_path / "model.pt", 0), (tmp_path / "1" / "model.pt", 20)):
        assert (
            call(installed / "unaware_host", model, tmp_path / "cases.pt")
            == f"{right} right answers\n"
        )


def test_cmake_project_rewrites_and_runs_towers(installed, workload_file):
    model = workload_file("towers")
    assert "engine: Static Runtime" in call(
        installed / "predictor", model, model.with_suffix(".requests.pt"), cwd=installed
    )


def test_only_the_public_api_is_exported(installed):
    def exported(name):
        lines = call(
            "nm", "-DC", "--defined-only", installed / "prefix" / "lib" / name
        ).splitlines()
        return {line.split(maxsplit=2)[2].split("(")[0].split("[")[0] for line in lines}

    # With these, librecfuse_rewrite.so tries precisions, stages updates, counts and profiles.
    owners = {name.replace("::rows", "").split("::")[1] for name in exported("librecfuse.so")}
    assert owners == {
        "PrecisionTrial",
        "StagedWeights",
        "StepTimer",
        "Tally",
        "TallyScope",
        "countFallback",
        "countRequest",
        "countersOfWeights",
        "withoutNumbers",
    }
    headers = "".join(path.read_text() for path in (installed / "prefix" / "include").rglob("*.h"))
    assert "recfuse::optimize" in exported("librecfuse_rewrite.so")
    # The command and the Python package link the passes from this library, and need a few helpers.
    helpers = {
        "Builder",
        "Runner",
        "StateCopier",
        "allNodes",
        "asTorchRunsIt",
        "blankOf",
        "countNodes",
        "elementsOf",
        "filledIn",
        "forEachChild",
        "hasTrait",
        "inEvalMode",
        "judgeChanges",
        "objectionToBatching",
        "pairUp",
        "toleranceOf",
        "warmUpKindOf",
        "whereEqual",
    }
    unlisted = [
        name for name in exported("librecfuse_rewrite.so") if name.split("::")[-1] not in headers
    ]
    assert {name.split("::")[1] for name in unlisted} <= helpers


def test_wheel_from_a_git_url_rewrites_both_formats(tmp_path, workload_file):
    # A repository of the files as they are now.
    git = [
        "git",
        f"--git-dir={tmp_path / 'source.git'}",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test",
    ]
    call(*git, "init", "--bare")
    call(*git, f"--work-tree={ROOT}", "add", "--all", cwd=ROOT)
    call(*git, f"--work-tree={ROOT}", "commit", "--message=test", cwd=ROOT)
    url = f"git+file://{tmp_path / 'source.git'}"
    pip = [sys.executable, "-m", "pip"]
    environment = {**os.environ, "CMAKE_BUILD_PARALLEL_LEVEL": str(os.cpu_count())}
    # The quickest build, since this tests the packaging: not optimized, in few units, for one GPU.
    environment |= {
        "SKBUILD_CMAKE_BUILD_TYPE": "None",
        "SKBUILD_CMAKE_DEFINE": "CMAKE_UNITY_BUILD_BATCH_SIZE=0;CMAKE_DISABLE_PRECOMPILE_HEADERS=ON",
        "CXXFLAGS": "-DNDEBUG",
        "CUDAARCHS": "80",
    }
    call(*pip, "wheel", "--no-build-isolation", "--no-deps", "-w", tmp_path, url, env=environment)
    # An environment with this one's packages, but without the checkout.
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith("recfuse"):
            (packages / package.name).symlink_to(package)
    call(python, "-m", "pip", "install", "--no-deps", *tmp_path.glob("*.whl"))

    model = workload_file("towers")
    shutil.copy(model, tmp_path)
    shutil.copy(model.with_suffix(".requests.pt"), tmp_path / "requests.pt")
    printed = call(
        python.with_name("recfuse"),
        "optimize",
        "towers.pt",
        "-o",
        "fast.pt",
        "--inputs",
        "requests.pt",
        cwd=tmp_path,
    )
    assert "fused into: " in printed
    program = torch.export.export(torch.nn.Linear(4, 2), (torch.ones(3, 4),))
    torch.export.save(program, tmp_path / "layer.pt2")
    optimize = python.with_name("recfuse"), "optimize", "layer.pt2", "-o", "layer.pt"
    assert "verified on 1" in call(*optimize, cwd=tmp_path, env={"PATH": os.defpath})
    script = (
        "import fbgemm_gpu, recfuse, torch; requests = torch.load('requests.pt');"
        "fast = recfuse.optimize(torch.jit.load('towers.pt'), example_inputs=requests);"
        "assert torch.equal(fast(*requests[0]), torch.jit.load('fast.pt')(*requests[0]));"
        "print(recfuse.serving_library_path())"
    )
    assert call(python, "-c", script, cwd=tmp_path).startswith(str(packages))
