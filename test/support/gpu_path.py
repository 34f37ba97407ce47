import torch


def gpu_path_of(module):
    """The rewritten model's fast path for a GPU, as a function that also takes CPU tensors."""
    graph = module.graph.copy()
    guards = graph.findAllNodes("recfuse::request_matches")
    assert len(guards) == 2, "the model has one fast path for all devices"
    graph.setInsertPoint(next(iter(graph.nodes())))
    for guard, matches in zip(guards, (False, True), strict=True):
        guard.output().replaceAllUsesWith(graph.insertConstant(matches))
    torch._C._jit_pass_constant_propagation_immutable_types(graph)
    torch._C._jit_pass_dce(graph)
    function = torch._C._create_function_from_graph("gpu_path", graph)
    kinds = [node.kind() for node in graph.nodes()]
    return lambda *request: function(module._c, *request), kinds
