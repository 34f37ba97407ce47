"""Calls the ops in torch's registry, to find those that do more than their schemas say."""

import itertools

import torch

# For each type of parameter, as source text.
CHOICES = {
    "Tensor": ["torch.ones([2, 2])", "torch.ones([2])", "torch.zeros([2], dtype=torch.int64)"],
    "int": ["0", "1", "2"],
    "float": ["0.0", "1.0"],
    "number": ["1"],
    "bool": ["False", "True"],
    "List[int]": ["[2, 2]", "[1, 2]", "[0]", "[0, 0]"],
    "Device": ['torch.device("cpu")'],
    "str": ['"ij->ij"'],
}
MOST_CALLS = 24
# Two crash on such arguments, one returns an address, and torch cannot load code with a SymBool.
FRAGILE = {
    "aten::native_batch_norm",
    "aten::quantized_lstm_cell",
    "aten::fbgemm_pack_gemm_matrix_fp16",
    "aten::sym_is_contiguous",
}


def calls_of(schema):
    """A few calls, as text, whose first argument is or holds `x`. Defaults are left as they are."""
    needed = [each for each in schema.arguments if not each.has_default_value()]
    types = [str(each.type) for each in needed]
    first = {"Tensor": "x", "List[Tensor]": "[x]"}.get(types[0]) if types else None
    if not first or any(each.is_out for each in needed) or schema.name in FRAGILE:
        return []
    others = [["None"] if t.startswith("Optional") else CHOICES.get(t, []) for t in types[1:]]
    function = "torch.ops." + schema.name.replace("::", ".")
    labels = [f"{each.name}=" if each.kwarg_only else "" for each in needed]
    return [
        f"{function}({', '.join(map(str.__add__, labels, arguments))})"
        for arguments in itertools.islice(itertools.product([first], *others), MOST_CALLS)
    ]


def whole():
    return torch.tensor([[1.0, 2.0], [3.0, 5.0]])


def window():
    """The same values, amid others."""
    return torch.tensor([[9.0, 9.0, 9.0], [1.0, 3.0, 9.0], [2.0, 5.0, 9.0]])[1:, :2].t()


def first_of(result):
    return result[0] if isinstance(result, list | tuple) and result else result


def are_close(a, b):
    try:
        torch.testing.assert_close(a, b, equal_nan=True, rtol=1e-3, atol=1e-3)
    except AssertionError:
        return False
    return True


def secret_of(schema, text):
    """What the call does that its schema does not declare, if anything."""

    def call(x):
        return first_of(eval(text, {"torch": torch, "x": x}))

    x = whole()
    memory = x.untyped_storage()
    result = call(x)
    declared = schema.arguments[0].alias_info
    if x.untyped_storage() is not memory or (x.shape, x.stride()) != ((2, 2), (2, 1)):
        return "reshapes"
    if declared is None and not torch.equal(x, whole()):
        return "writes"
    if declared is None and torch.is_tensor(result) and result.untyped_storage() is memory:
        return "aliases"
    if "empty" in schema.name or (declared is not None and declared.is_write):
        return None
    if not all(are_close(call(whole()), result) for _ in range(8)):
        return "varies"
    return None if are_close(call(window()), result) else "reads layout"


def secrets(is_wanted):
    """Triples of a kind of secret, a schema, and a call that shows it."""
    found = {}
    for schema in torch._C._jit_get_all_schemas():
        for text in calls_of(schema) if is_wanted(schema.name) else []:
            try:
                secret = secret_of(schema, text)
            except (RuntimeError, IndexError, ValueError, TypeError, AttributeError):
                continue
            if secret:
                found.setdefault((secret, schema.name), (secret, schema, text))
    return list(found.values())
