"""Each check rewrites the random model of a seed, and compares it with the original."""

import functools
import io
import random
import re
import warnings
from dataclasses import replace

import fbgemm_gpu  # noqa: F401
import torch

import recfuse
from differential import rankers
from differential.exports import Export
from differential.host import compile_program, draw_updates, make_request, odd_requests
from differential.layers import Layer
from differential.ranker_requests import draw_requests, draw_samples
from differential.rounding import assert_rounds_alike, with_ties_alike
from differential.sequences import Sequencer
from recfuse._models import take
from recfuse._rewrite import _rewrite
from support.answers import assert_equal, assert_same_outcome, run
from support.steps import fallbacks_counted, no_fallback

# What the IR says of each.
SKIPS = {
    "windows": "Its window",
    "causal attention": "without later keys",
    "takes": "= take",
    "scoring": "the items of",
    "blind queries": "NaN outside it",
    "merged layers": " times s",
    "factors": "with the factors",
    "stand-ins": "aten::narrow",
}
# enable_out_variant, optimize_memory, manage_output_tensors
PLANNERS = [(False, False, False), (True, False, False), (True, True, False), (True, True, True)]


def load_libraries():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.ops.recfuse_tools.emulate_precisions(True)
    torch.ops.load_library(str(recfuse.fb_library_path()))
    torch.ops.load_library(str(recfuse.fb_library_path().with_name("librecfuse_testing.so")))


def saved(module):
    buffer = io.BytesIO()
    torch.jit.save(module, buffer)
    return buffer.getvalue()


def loaded(file):
    return torch.jit.load(io.BytesIO(file))


def prepare(graph):
    """What torch's executor does before its first run, unless its optimizer is off."""
    torch._C._jit_pass_inline(graph)
    torch._C._jit_pass_constant_propagation_immutable_types(graph)
    torch._C._jit_pass_autocast(graph)
    torch._C._jit_pass_dce_graph(graph)


def plainly(module):
    """The executor's later optimizations would only take time."""
    prepare(module.graph)

    def call(*arguments):
        with torch.jit.optimized_execution(False):
            return module(*arguments)

    return call


def errors_in(served):
    return [each.error and each.error.strip().splitlines()[-1] for each in served[0]]


def serve(module, engine, requests, updates):
    """Copies of the outcomes, and the results themselves as they are after the last request."""
    outcomes, results = [], []
    for request, update in zip(requests, updates, strict=False):
        update(module)
        torch.default_generator.manual_seed(len(outcomes))
        outcome = run(engine, request)
        outcomes.append(
            replace(outcome, result=outcome.result and [each.clone() for each in outcome.result])
        )
        results.append(outcome.result)
    return outcomes, results


def assert_served_alike(actual, expected):
    for outcome, wanted in zip(actual[0], expected[0], strict=True):
        assert_same_outcome(outcome, wanted)
    # No later request may disturb an earlier result.
    assert_equal(actual[1], expected[1])


def static_model(module, planner):
    static = torch.classes.recfuse_testing.StaticModel(module._c, *planner)
    return lambda *arguments: static.run(arguments)


def compare_writes(original, module, requests):
    """A call from Python copies dicts and objects, and so hides what the model stores in them."""
    try:
        differences = recfuse.verify(original, module, requests, exact=True)["differences"]
    except RuntimeError as error:
        if "every request raises" not in str(error):
            raise
    else:
        assert not differences, differences


def passes_in(report):
    assert not [each for each in report["remarks"] if "internal error" in each["message"]]
    return {each["pass"] for each in report["remarks"] if each["applied"]}


# Odd requests may leave the steps, but never for an internal error.
@fallbacks_counted()
def check(body, seed):
    """Returns the passes that fired, and how many requests raised. Asserts the same answers."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    sizes = [make_request(batch) for batch in (2, 23, 1)]
    requests = sizes + odd_requests(rng, body)
    samples = [make_request(batch) for batch in rng.choice([(), (3,), (3, 4), (4, 1)])]
    options = {"stock_ops": seed % 10 == 9 and "autocast" not in body, "passes": (), "skip": ()}
    updates = [lambda module: None] * len(requests)
    if seed % 3 == 0:
        updates = draw_updates(rng, len(requests), options["stock_ops"])
    original = compile_program(body, updates)
    module, report = _rewrite(take(original, samples), exact=True, **options)
    file, original_file = saved(module), saved(original)
    if "given" in body or '"] = ' in body:
        compare_writes(original, loaded(file), requests)

    # Each engine must start from the saved state, if anything changes it.
    has_state = seed % 3 == 0 or re.search(
        r"neg|self\.(history|counter|warning|learning|kept =)", body
    )
    fresh = loaded if has_state else functools.cache(loaded)

    def expect(count):
        return serve(module := fresh(original_file), plainly(module), requests[:count], updates)

    def compare(make_engine, expected, optimizes=True):
        module = fresh(file) if optimizes else loaded(file)
        if not optimizes and "autocast" in body:
            prepare(module.recfuse_general_forward.graph)
        actual = serve(module, make_engine(module), requests[: len(expected[0])], updates)
        assert_served_alike(actual, expected)

    @functools.cache
    def optimizer_drops_errors():
        """torch drops some unused values with their errors, in a general path as in the original."""
        optimized = serve(module := loaded(original_file), module, requests, updates)
        return errors_in(optimized) != errors_in(expected)

    expected = expect(len(requests))
    engines = [(recfuse.Predictor, expected), (lambda module: module, expected)]
    # Static Runtime refuses `with` blocks, and without an op of ours, cannot call the counter.
    if "autocast" not in body and not (options["stock_ops"] and "self.counter" in body):
        first_three = expect(3)
        engines += [
            (functools.partial(static_model, planner=each), first_three) for each in PLANNERS
        ]
    for make_engine, wanted in engines:
        try:
            compare(make_engine, wanted)
        except AssertionError:
            if not optimizer_drops_errors():
                raise
            with torch.jit.optimized_execution(False):
                compare(make_engine, wanted, optimizes=False)
    return passes_in(report), sum(map(bool, errors_in(expected))), len(requests)


def skips_in(report):
    return {name for name, text in SKIPS.items() if text in "".join(report["programs"])}


def shapes_in(arguments):
    names = ("past", "views", "values", "user_values")
    return ", ".join(f"{name} {list(arguments[0][name].shape)}" for name in names)


def check_ranker(seed):
    """As check(), for a ranker. Unless the rewrite is exact, it may round in another way."""
    # Not the ranker's own stream, or its first choices would decide the requests too.
    rng = random.Random(f"requests {seed}")
    torch.manual_seed(seed)
    ranker = rankers.Ranker(seed)
    original = ranker.compile()
    requests = draw_requests(rng, ranker)
    samples = draw_samples(rng, ranker)
    exact = rng.random() < 0.25
    skip = rng.choice([(), (), (), (), ["compute_once"], ["skip_padding"], ["fuse_rows"]])
    module, report = _rewrite(take(original, samples), False, (), skip, exact=exact)
    module, original = loaded(saved(module)), loaded(saved(original))
    engines = [plainly(original), recfuse.Predictor(module), module]
    changed = rng.choice(list(original.state_dict()))
    raised = 0
    for request in requests:
        with fallbacks_counted() as reasons:
            expected, *outcomes = (run(engine, request.arguments) for engine in engines)
        raised += expected.error is not None
        for outcome in outcomes:
            if exact:
                assert_same_outcome(outcome, expected)
            else:
                assert_rounds_alike(outcome, expected, original, request.arguments)
        assert all(map(ranker.may_leave_for, reasons)) or expected.error or request.excuse, (
            f"{shapes_in(request.arguments)} left the steps: {dict(reasons)}\n"
            f"samples: {[shapes_in(each) for each in samples]}, exact: {exact}, skip: {skip}"
        )
        if request is requests[1]:
            for each in (original, module):
                getattr(each, changed).mul_(1.25)
    return passes_in(report), raised, len(requests)


def check_sequencer(seed):
    """As check_ranker(). Halfway, a row of a table becomes one that nothing may be skipped for."""
    rng = random.Random(f"requests {seed}")
    torch.manual_seed(seed)
    model = Sequencer(seed)
    samples = [model.request(rng, *sizes) for sizes in rng.choice([((6, 12), (2, 9)), ((4, 4),)])]
    skip = rng.choice([(), (), (), (), (), ["compute_once"], ["skip_padding"]])
    module, report = _rewrite(take(model.compile(), samples), False, (), skip)
    module, original = loaded(saved(module)), model.compile()
    requests, raised = model.requests(rng), 0
    for index, request in enumerate([*requests, *requests[:3]]):
        if index == len(requests):
            name, row, value = model.spoiled_row(rng)
            for each in (original, module):
                getattr(each, name)[row] = getattr(each, name)[row] * value
        expected = run(plainly(original), request)
        with fallbacks_counted() as reasons:
            outcome = with_ties_alike(run(module, request), expected, model.tolerance)
        raised += expected.error is not None
        assert_rounds_alike(outcome, expected, original, request, model.tolerance, most=1e30)
        assert expected.error or not reasons, f"{request[0]['ids'].shape}: {dict(reasons)}"
    programs = sum("row_program" in node for node in report["fast_path"])
    only_looks_up = model.source.count("self.") == 1
    assert programs == 1 or only_looks_up, report["fast_path"]
    return passes_in(report) | skips_in(report), raised, len(requests) + 3


def check_export(seed):
    """As check_ranker(). Halfway, the map of ids changes."""
    rng = random.Random(f"requests {seed}")
    model = Export(seed)
    samples = [model.request(rng, *sizes) for sizes in rng.choice([((6,), (2,)), ((4, 1),)])]
    skip = rng.choice([(), (), (), (), ["compute_once"], ["skip_padding"], ["undo_joins"]])
    module, report = _rewrite(take(model.compile(), samples), False, (), skip)
    file, original = saved(module), model.compile()
    modules = [original, loaded(file), loaded(file)]
    engines = [plainly(original), modules[1], recfuse.Predictor(modules[2], rewrite=False)]
    usual, odd = model.requests(rng)
    raised = 0
    for index, request in enumerate([*usual, *odd, *usual[2:]]):
        if index == len(usual):
            for each in modules:
                each.slots.copy_(each.slots.roll(1))
        with fallbacks_counted():
            (expected,), *others = (
                serve(None, engine, [request], [lambda _: None])[0] for engine in engines
            )
        raised += expected.error is not None
        for (outcome,) in others:
            assert_same_outcome(outcome, expected, rtol=1e-4, atol=1e-4)
    return passes_in(report) | skips_in(report), raised, index + 1


@no_fallback()
def check_layer(seed):
    """Halfway, the weights change. The tolerance is so wide that it keeps no layer in float32."""
    layer = Layer(seed)
    original, samples = layer.compile(), [layer.request(6), layer.request(2)]
    rounding = {"precision": layer.precision, "tolerance": 1e30}
    module, report = _rewrite(take(original, samples), False, (), (), **rounding)
    module, original = loaded(saved(module)), loaded(saved(original))
    for batch in (1, 23, 7):
        usual = layer.request(batch)
        for request in (usual, layer.unlike(usual)):
            answer = module(*request)
            layer.assert_within_bound(answer, plainly(original)(*request), request, usual)
            assert_equal(module(request[0][-1:], request[1]), answer[-1:])
        if batch == 23:
            for each in (layer, original, module):
                each.weight.mul_(-3)
    is_rounded = f"in {layer.precision}" in "".join(report["programs"])
    assert is_rounded or "cat" in layer.input, report["layers"]
    return passes_in(report) | ({layer.precision} if is_rounded else set()), 0, 6
