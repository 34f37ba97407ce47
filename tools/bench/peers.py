"""ONNX Runtime, OpenVINO and AOTInductor, on one thread, each with one build for all batch sizes."""

import contextlib
import hashlib
import io
import tempfile
from functools import partial
from pathlib import Path

import onnxruntime
import openvino
import torch
from onnxruntime.quantization import quant_pre_process, quantize_dynamic
from torch import Tensor, nn
from torch._inductor import aoti_compile_and_package, aoti_load_package
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.export import Dim, ExportedProgram

from tools.bench.lineup import Entry, Way
from tools.bench.machine import processor
from tools.bench.timing import from_python
from tools.models.public_models import Case, Request
from tools.models.workloads import Arguments

# If it equalled the width of a layer, an exporter could take the batch for that constant.
EXAMPLE_BATCH = 41


def tensors_of(request: Request) -> tuple[Tensor, ...]:
    return tuple(request.values()) if isinstance(request, dict) else (request,)


class Positional(nn.Module):
    """The model with an argument for each tensor of its request, which is how the peers call it."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        request = case.request(EXAMPLE_BATCH)
        self.model = case.portable or case.model
        self.keys = list(request) if isinstance(request, dict) else None
        self.example = tensors_of(request)
        self.eval()

    def forward(self, *tensors: Tensor) -> object:
        return self.model(dict(zip(self.keys, tensors, strict=True)) if self.keys else tensors[0])


def one_or_all(results: list[Tensor]) -> object:
    return results[0] if len(results) == 1 else tuple(results)


def dynamic_batch(model: Positional) -> tuple[object, ...]:
    """Unlike Dim.AUTO, this raises if the model fixes the batch."""
    return (tuple({0: Dim.DYNAMIC} for _ in model.example),)


def traced_to_onnx(model: Positional, names: list[str]) -> bytes:
    file = io.BytesIO()
    # Axes of one length share a name, which tells the optimizer that they are equal.
    axes = {name: {0: f"rows{len(each)}"} for name, each in zip(names, model.example, strict=True)}
    torch.onnx.export(
        model,
        model.example,
        file,  # type: ignore[arg-type]
        input_names=names,
        dynamic_axes=axes,
        dynamo=False,
    )
    return file.getvalue()


def exported_to_onnx(model: Positional, names: list[str]) -> bytes:
    shapes = dynamic_batch(model)
    program = torch.onnx.export(
        model,
        model.example,
        input_names=names,
        dynamic_shapes=shapes,
        opset_version=23,
        verbose=False,
    )
    assert program is not None
    return bytes(program.model_proto.SerializeToString())


def to_onnx(case: Case, exported: bool = False) -> tuple[bytes, list[str]]:
    """The file, and the name of each tensor of a request."""
    model = Positional(case)
    names = [f"input{i}" for i in range(len(model.example))]
    # ONNX has no op for torch's fused encoder layer.
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        # A failed export prints its whole graph, and the table's notes give the cause.
        with contextlib.redirect_stderr(io.StringIO()):
            return (exported_to_onnx if exported else traced_to_onnx)(model, names), names
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def with_int8_layers(file: bytes) -> bytes:
    """The tables stay in float32, as ours do. Without VNNI, weights of 8 bits would saturate."""
    has_vnni = "vnni" in torch.ops.recfuse.product_kernel("int8")
    with tempfile.TemporaryDirectory() as folder:
        plain, folded, quantized = (Path(folder, f"{i}.onnx") for i in range(3))
        plain.write_bytes(file)
        quant_pre_process(plain, folded, skip_symbolic_shape=True)
        quantize_dynamic(folded, quantized, ["MatMul"], per_channel=True, reduce_range=not has_vnni)
        return quantized.read_bytes()


def open_vino(case: Case) -> Way:
    """In the precision that it chooses for the processor."""
    file, names = to_onnx(case)
    core = openvino.Core()
    options = {"INFERENCE_NUM_THREADS": 1, "NUM_STREAMS": 1, "ENABLE_CPU_PINNING": False}
    model = core.compile_model(core.read_model(file), "CPU", options)
    request = model.create_infer_request()

    def enter(arguments: Arguments) -> Entry:
        tensors = dict(zip(names, tensors_of(*arguments), strict=True))
        arrays = [tensors[min(each.names & tensors.keys())].numpy() for each in model.inputs]
        call = partial(request.infer, arrays, share_inputs=True, share_outputs=True)
        return Entry(
            lambda: one_or_all(list(map(torch.tensor, call().to_tuple()))), from_python(call)
        )

    return enter


def onnx_runtime(case: Case, exported: bool = False, in_int8: bool = False) -> Way:
    file, names = to_onnx(case, exported)
    file = with_int8_layers(file) if in_int8 else file
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # What it would log as an error, it also raises.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])

    def enter(arguments: Arguments) -> Entry:
        tensors = dict(zip(names, tensors_of(*arguments), strict=True))
        # The export drops an input that the model does not read.
        arrays = {each.name: tensors[each.name].numpy() for each in session.get_inputs()}
        call = partial(session.run, [each.name for each in session.get_outputs()], arrays)
        return Entry(lambda: one_or_all(list(map(torch.from_numpy, call()))), from_python(call))

    return enter


def package_path(program: ExportedProgram, options: dict[str, bool]) -> Path:
    """In Inductor's cache, under a name that changes with all that the package is made from."""
    recipe = (torch.__version__, processor(), options, program.graph_module.code)
    digest = hashlib.sha256(repr(recipe).encode())
    for tensor in (*program.state_dict.values(), *program.constants.values()):
        digest.update(tensor.detach().numpy().tobytes())
    return Path(cache_dir()) / f"recfuse-bench-{digest.hexdigest()[:32]}.pt2"


@torch.no_grad()
def aot_inductor(case: Case, max_autotune: bool) -> Way:
    model = Positional(case)
    with contextlib.redirect_stderr(io.StringIO()):
        program = torch.export.export(model, model.example, dynamic_shapes=dynamic_batch(model))
    options = {"freezing": True, "max_autotune": max_autotune}
    path = package_path(program, options)
    if not path.exists():
        unfinished = path.with_suffix(".unfinished.pt2")
        # Tuning reports each of its trials, which would land inside the table.
        with contextlib.redirect_stderr(io.StringIO()):
            aoti_compile_and_package(
                program, package_path=str(unfinished), inductor_configs=dict(options)
            )
        unfinished.rename(path)
    # The loader is called directly: its wrapper parses the call's signature on every call.
    loader = aoti_load_package(str(path), run_single_threaded=True).loader

    def enter(arguments: Arguments) -> Entry:
        call = partial(loader.run, list(tensors_of(*arguments)))
        return Entry(lambda: one_or_all(call()), from_python(call))

    return enter
