"""Spellings of each op in the row table. operands.py has the names that they use, and W is a width."""

from dataclasses import dataclass

WIDTHS = (7, 9, 15, 17, 63, 65)
# Each count of vectors in a panel, whole and with a tail, and products too narrow for panels.
PRODUCT_WIDTHS = (1, 2, 3, 7, 8, 9, 16, 17, 31, 33, 48, 49, 64, 65, 129, 150)
# Around a vector, a chunk of 128 that takes a short rest along, and a block of the depth.
PRODUCT_DEPTHS = (1, 3, 17, 128, 159, 161, 1201)
# Each rest after tiles of 6 and 8 rows, and more rows than a block has.
PRODUCT_BATCHES = (*range(18), 199)


@dataclass(frozen=True)
class Case:
    op: str
    spelling: str
    # Whether x and its kin are [batch, steps, W], and not [batch, W].
    history: bool
    traced: bool = False
    widths: tuple[int, ...] = WIDTHS
    batches: tuple[int, ...] = (0, 1, 2, 13)
    depth: int = 21
    # Whether its steps serve an empty batch or history, which torch answers.
    empty: bool = True

    def __str__(self):
        shape = "history" if self.history else "matrix"
        depth = f", depth {self.depth}" if "deep" in self.spelling else ""
        return f"{self.op}: {self.spelling} ({shape}{depth})"


CASES = []


def add(op, *spellings, on=(False, True), **options):
    """In a spelling, OP is the op's name."""
    name = op if "::" in op else f"aten::{op}"
    for spelling in spellings:
        spelling = spelling.replace("OP", name.split("::")[1])
        CASES.extend(Case(name, spelling, history, **options) for history in on)


def matrix(op, *spellings, **options):
    add(op, *spellings, on=(False,), **options)


def history(op, *spellings, **options):
    add(op, *spellings, on=(True,), **options)


def each(ops, kind, *spellings, **options):
    for op in ops.split():
        kind(op, *spellings, **options)


# Arithmetic. Only a temporary may be written to.
each("add sub mul div", add, "x.OP(p)")
each("add sub mul div", matrix, "x.OP(0.3)", "x.OP(v)", "x.OP(p[:, :1])", "(x * 3).OP_(p)")
each("add sub mul", matrix, "i.OP(j)", "i32.OP(2000000011)", "(i + 1).OP_(3)")
each("add sub", matrix, "x.OP(y, alpha=0.3)")
add("rsub", "torch.rsub(x, 0.3)")
matrix("rsub", "torch.rsub(x, 0.3, alpha=2)", "torch.rsub(i, 3)")
matrix("div", "i / 4")
each("multiply true_divide", matrix, "x.OP(p)")
add("remainder", "i % 7")
matrix("remainder", "i32 % 3", "(i + 1).remainder_(5)")
add("pow", "p.pow(1.7)")
matrix("pow", "x.pow(2)", "x.pow(3)", "p.pow(0.5)", "p.pow(-0.5)", "p.pow(x)", "(x * 3).pow_(2)")
each("square neg abs", add, "x.OP()")
each("square neg abs", matrix, "(x * 3).OP_()")
matrix("neg", "-i")
matrix("abs", "i.abs()", "i32.abs()")
matrix("mul", "a * b")
add("nan_to_num", "(x / (i * 1.0) * j).nan_to_num(0.5, 7.0, -9.0)")
add("isnan", "x.log().isnan()")
each("maximum minimum", add, "x.OP(y)")
each("maximum minimum", matrix, "i.OP(j)")
add("clamp", "x.clamp(-0.5, 1)")
matrix("clamp", "x.clamp(max=y)", "x.clamp(y, p)", "i.clamp(-2, 5)", "(x * 3).clamp_(-0.5, 1)")
matrix("clip", "x.clip(-0.5, 1)")
each("clamp_min clamp_max", add, "x.OP(0.3)")
each("clamp_min clamp_max", matrix, "x.OP(y)", "(i + 1).OP_(2)")
add("addcmul", "x.addcmul(y, p, value=0.3)")
matrix("addcmul", "(x * 3).addcmul_(y, p)")

# Comparisons and masks. Integers have ties, which tell < from <=.
each("lt gt le ge eq ne", add, "i.OP(j)")
each("lt gt le ge eq ne", matrix, "x.OP(y)", "(i * 0.5).OP(1.5)", "i32.OP(2)", "(i + 1).OP_(j)")
add("__and__", "a & b", "i & j")
each("__or__ __xor__", add, "i.OP(j)")
each("bitwise_and bitwise_or bitwise_xor", matrix, "i.OP(-6)", "i32.OP(j)")
matrix("__xor__", "a ^ b")
each("__lshift__ bitwise_left_shift", matrix, "i.OP(61) >> 58", "i32.OP(30)")
each("__rshift__ bitwise_right_shift", add, "i.OP(2)")
add("floor_divide", "i // 3")
add("fmod", "i.fmod(3)")
matrix("div", *(f"i32.div(3, rounding_mode={mode!r})" for mode in ("floor", "trunc")))
matrix("remainder", "(i * 3000000000000000001) % 2305843009213693951 % 7")
# The slots are not sorted.
add("searchsorted", "torch.searchsorted(slots, i)", "torch.searchsorted(slots, x, right=True)")
add("bucketize", "torch.bucketize(x, edges)")
matrix("bucketize", "torch.bucketize(i32, edges, right=True, out_int32=True)")
matrix("bucketize", "torch.bucketize(x.log(), edges)")
add("index", "slots[ids]")
matrix("tensor", "torch.where(a, x, torch.tensor(3, dtype=x.exp().erf().dtype))")
matrix("recfuse::table_rows", "torch.ops.recfuse.table_rows(fbgemms, id, W, 2)")
INT8_ROWS = "torch.ops.recfuse.table_rows(fbgemms, values, W, 2)"
history("recfuse::table_rows", f"torch.segment_reduce({INT8_ROWS}, 'max', lengths=lengths)")
matrix(
    "recfuse::table_rows",
    *(f"torch.ops.recfuse.table_rows(fbgemms, id, (W + 3) // 4 * 4, {kind})" for kind in (3, 4)),
)
add("log2", "p.log2()")
matrix(
    "log2",
    "(i * 2048).log2() <= 13",
    "(i + 4194304).log2().long() - 22",
    "(i + 2097152).log2().ceil()",
)
add("linalg_norm", "torch.linalg.norm(x, None, [-1], True)")
add("pad", "torch.nn.functional.pad(x, [2, -1], value=0.5)", empty=False)
matrix("constant_pad_nd", "torch.constant_pad_nd(i, [-3, 1], 7)", empty=False)
WINDOWS = "torch.nn.functional.pad(x + 1, [0, 0, 0, 14 - x.size(1)]).transpose(0, 1)"
for kind in ("sum", "mean"):
    history(
        "segment_reduce",
        f"torch.segment_reduce({WINDOWS}, {kind!r}, lengths=windows).transpose(0, 1)",
        empty=False,
    )
add("__or__", "a | b")
each("bitwise_and bitwise_or logical_and logical_or", add, "a.OP(b)")
each("bitwise_and bitwise_or logical_and logical_or", matrix, "(x > 0).OP_(b)")
each("bitwise_not logical_not", add, "a.OP()")
each("bitwise_not logical_not", matrix, "(x > 0).OP_()")
add("where", "torch.where(a, x, y)")
matrix("where", "torch.where(a, x, 0.3)", "torch.where(a, 0.3, y)", "torch.where(a, i, j)")
add("masked_fill", "x.masked_fill(a, -1e9)")
matrix("masked_fill", "i.masked_fill(a, 3)", "(x * 3).masked_fill_(a[:, :1], 0.3)")

# Activations.
each("relu sigmoid tanh exp expm1 erf", add, "x.OP()")
each("relu sigmoid tanh exp expm1 erf", matrix, "(x * 3).OP_()")
each("log log1p sqrt rsqrt reciprocal", add, "p.OP()")
each("log log1p sqrt rsqrt reciprocal", matrix, "(p * 3).OP_()")
ACTIVATIONS = "hardtanh leaky_relu silu gelu elu selu relu6 hardsigmoid hardswish mish"
each(ACTIVATIONS + " softplus", add, "torch.ops.aten.OP(x)")
each(ACTIVATIONS, matrix, "torch.ops.aten.OP_(x * 3)")
matrix("relu", "i.relu()")
matrix("hardtanh", "torch.ops.aten.hardtanh(x, -0.3, 2.0)")
matrix("leaky_relu", "torch.ops.aten.leaky_relu(x, 0.3)")
add("gelu", "torch.ops.aten.gelu(x, approximate='tanh')")
matrix("softplus", "torch.ops.aten.softplus(x, 2.0, 3.0)")
matrix("elu", "torch.ops.aten.elu(x, 0.7, 1.3, 0.5)")
add("prelu", "x.prelu(one)")
matrix("prelu", "x.prelu(v)", "fields.transpose(1, 2).prelu(v)")

# Reductions.
REDUCTIONS = "sum mean amax amin var std"
each(REDUCTIONS, add, "x.OP([-1])")
each(REDUCTIONS, history, "x.OP([1])")
each(REDUCTIONS, matrix, "fields.OP([1], keepdim=True)", "fields.OP([1, 2])")
add("sum", "a.sum(1)")
each("any all", add, "a.OP(1)", "a[..., :2].OP(-1, True)")
each("var std", matrix, "x.OP([1], unbiased=False)", "x.OP([1], correction=0)")
each("max min", add, "x.OP(-1)[0]", "x.OP(1, True)[0]")
each("max min", matrix, "x.OP(y)")
add("linalg_vector_norm", "torch.linalg.vector_norm(x, 2, [1])")
add("norm", "torch.ops.aten.norm(x, 2, [-1], True)")
add("frobenius_norm", "torch.frobenius_norm(x, [-1])")
each("softmax log_softmax", add, "x.OP(-1)")
each("softmax log_softmax", history, "x.OP(1)")
each("softmax log_softmax", matrix, "fields.OP(1)")
add("cosine_similarity", "torch.cosine_similarity(x, y, -1)")
matrix("cosine_similarity", "torch.cosine_similarity(fields, x.unsqueeze(1), 2)")
add("layer_norm", "torch.layer_norm(x, [W], v, u)")
matrix("layer_norm", "torch.layer_norm(x, [W], v)", "torch.layer_norm(fields, [5, W])")
NORM = "u, v, False, 0.1, 1e-5, False)"
matrix("batch_norm", f"torch.batch_norm(x, v, u, {NORM}", f"torch.batch_norm(x, None, None, {NORM}")
history("batch_norm", f"torch.batch_norm(x.transpose(1, 2), v, u, {NORM}.transpose(1, 2)")

# Products.
LINEAR = "torch.nn.functional.linear"
for depth in PRODUCT_DEPTHS:
    shapes = {"widths": PRODUCT_WIDTHS, "batches": PRODUCT_BATCHES, "depth": depth}
    matrix("linear", f"{LINEAR}(deep, layer, u)", **shapes)
shapes = {"widths": PRODUCT_WIDTHS, "batches": PRODUCT_BATCHES, "depth": 161}
matrix("linear", f"torch.batch_norm({LINEAR}(deep, layer, u), v, u, {NORM}.relu()", **shapes)
history("linear", f"{LINEAR}(deep, layer, u).relu()", **shapes)
add("linear", f"{LINEAR}(x, square)", f"{LINEAR}(x, square, u).masked_fill(a[..., :1], 0.3)")
add("matmul", "x @ square", "x @ u")
matrix("matmul", "square @ fields.transpose(1, 2)", "x.unsqueeze(1) @ fields.transpose(1, 2)")
history("matmul", "x @ item.unsqueeze(2)", "y[:, :, :1].transpose(1, 2) @ x")
matrix("mm", "x.mm(square)")
matrix("mv", "x.mv(u)")
matrix("bmm", "fields.bmm(fields.transpose(1, 2))")
matrix("bmm", "fields.transpose(1, 2).bmm(fields)", widths=PRODUCT_WIDTHS)
history("bmm", "x.bmm(fields.transpose(1, 2))")
matrix("addmm", "u.addmm(x, square)", "y.addmm(x, square)", "(y * 3).addmm_(x, square)")
matrix("baddbmm", "fields.baddbmm(fields[:, :, :5], fields)")
matrix("baddbmm", "(fields * 3).baddbmm_(fields[:, :, :5], fields)")
matrix("conv1d", "torch.conv1d(fields.transpose(1, 2), kernel, u)")
history("conv1d", "torch.conv1d(x.transpose(1, 2), kernel).transpose(1, 2)")
matrix("_convolution", "torch.conv1d(fields.transpose(1, 2), kernel, u)", traced=True)
matrix("einsum", "torch.einsum('bd,ed->be', [x, square])")
matrix("einsum", "torch.einsum('bfd,bgd->bgf', [fields, fields * 0.5])")
history("einsum", "torch.einsum('btd,bd->bt', [x, item])", "torch.einsum('btd,btd->bd', [x, y])")
add("tensordot", "torch.ops.aten.tensordot(x, square, [-1], [1])")
ATTEND = "torch.nn.functional.scaled_dot_product_attention"
matrix(
    "scaled_dot_product_attention",
    f"{ATTEND}(fields, fields * 0.5, fields + 1)",
    f"{ATTEND}(fields, fields * 0.5, fields + 1, y[:, :5].unsqueeze(1), scale=0.1)",
)
history(
    "scaled_dot_product_attention",
    f"{ATTEND}(item.unsqueeze(1), x, y)",
    f"{ATTEND}(item.unsqueeze(1), x, y, a[:, :, 0].unsqueeze(1))",
)
history(
    "scaled_dot_product_attention",
    f"{ATTEND}(x * 0.3, y, p, is_causal=True)",
    f"{ATTEND}(x * 0.3, y, p, a[:, :, 0].unsqueeze(1))",
    f"{ATTEND}(x * 0.3, fields, fields + 1)",
)
QKV = "W, 1, gates[: 3 * W], shifts[: 3 * W], square, u"
history(
    "_native_multi_head_attention",
    f"torch.OP(x, x, x, {QKV}, None, False)[0]",
    f"torch.OP(x, y, p, {QKV}, a[:, :, 0] & (ids < 0), True, True, 1)[1]",
    empty=False,
)
for flags in ("False, False", "True, True"):
    REST = f"{flags}, 1e-5, v, u, v, u, gates, shifts, gates.t() * 0.5, u"
    history("_transformer_encoder_layer_fwd", f"torch.OP(x, {QKV}, {REST})", empty=False)
matrix("einsum", "torch.einsum('btd,tdh->bth', [fields, stacked])")
matrix("einsum", "torch.einsum('bd,edh->beh', [x, stacked])")
matrix("matmul", "fields.unsqueeze(2) @ stacked")

# Recurrences. The tests of the pass that makes the packed ones have more.
GRU = "[gates[: 3 * W], gates[W:], shifts[: 3 * W], shifts[W:]], True, 1"
LSTM = "[gates, gates * 0.5, shifts, shifts], True, 1"
START, LENGTHS = "item.unsqueeze(0)", "lengths.clamp(1)"
history("gru", *(f"torch.gru(x, {START}, {GRU}, 0.0, False, False, True)[{i}]" for i in (0, 1)))
history(
    "lstm",
    *(f"torch.lstm(x, [{START}, {START}], {LSTM}, 0.0, False, False, True)[{i}]" for i in (0, 2)),
)
history(
    "recfuse::packed_gru",
    f"torch.ops.recfuse.OP(x, {LENGTHS}, {START}, {GRU}, False, True, 0.5, -1)[0]",
)
history(
    "recfuse::packed_lstm",
    f"torch.ops.recfuse.OP(x, {LENGTHS}, [{START}, {START}], {LSTM}, False, True, 0, -1)[2]",
)

# Positions.
each("tril triu", matrix, "fields.OP()", "fields.OP(-1)", "(fields > 0).OP(2)")
each("tril triu", history, "x.OP(1)", "i.OP()")
matrix("gather", "x.gather(1, ids % W)", "i.gather(1, ids % W)")
history("gather", "x.gather(1, (lengths - 1).clamp(0).view(-1, 1, 1).expand(-1, 1, W))")
history("index", "x[torch.arange(x.size(0)), lengths - 1]", empty=False)
add("index", "u[i.clamp(0, 6)]")
matrix("scatter", "x.scatter(1, ids % W, 0.3)", "(x * 3).scatter_(1, ids % W, 0.3)")
for result in (0, 1):
    matrix("topk", f"(x @ items.t().contiguous()).topk(9)[{result}]")
    matrix("topk", f"(x @ items.t()).topk(9)[{result}]", batches=(0, 1, 2, 5, 13, 70))

# Lookups.
OFFSETS = "torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)"
STARTS = "torch.ops.fbgemm.asynchronous_exclusive_cumsum(lengths)"
CLICKS = "torch.embedding(table, values)"
add("embedding", "torch.embedding(table, ids)")
matrix("embedding", "torch.embedding(table, ids.int()[:, 1])")
matrix("embedding", "torch.embedding(halves, ids).float()", "torch.embedding(brains, ids).float()")
# Bags whose ids need no cast go to pooled_lookup.
for mode in range(3):
    history(
        "embedding_bag", f"torch.embedding_bag(table, values32.long(), {STARTS}, False, {mode})[0]"
    )
    matrix(
        "embedding_bag",
        f"torch.nn.functional.embedding_bag(ids, table, mode={('sum', 'mean', 'max')[mode]!r})",
    )
history(
    "embedding_bag",
    f"torch.embedding_bag(table, values32.long(), {OFFSETS}, False, 0, False, shares, True)[0]",
    f"torch.embedding_bag(table, values32.long(), {STARTS}, False, 1, False, None, False, 2)[0]",
)
history("recfuse::offsets", f"torch.embedding_bag(table, values32.long(), {STARTS})[0]")
for kind in ("sum", "mean", "max"):
    history("segment_reduce", f"torch.segment_reduce({CLICKS}, {kind!r}, lengths=lengths)")
history("segment_reduce", f"torch.segment_reduce(jagged, 'sum', offsets={OFFSETS})")
history(
    "fbgemm::jagged_to_padded_dense",
    f"torch.ops.fbgemm.OP({CLICKS}, [{OFFSETS}], [ids.size(1)], 0.5)",
    f"torch.ops.fbgemm.OP(jagged, [{OFFSETS}], [4])",
)
history("fbgemm::jagged_2d_to_dense", f"torch.ops.fbgemm.OP({CLICKS}, {OFFSETS}, ids.size(1))")
for suffix, table in (("byte", "bytes"), ("4bit", "nibbles")):
    matrix(f"quantized::embedding_{suffix}", f"torch.ops.quantized.OP({table}, id)")
    history(
        f"quantized::embedding_bag_{suffix}",
        f"torch.ops.quantized.OP({table}, values, {OFFSETS}, False, 0, False, None, None, True)",
        f"torch.ops.quantized.OP({table}, values, {STARTS}, False, 0, False, shares, None, False)",
    )
add("index", "table[ids]")
matrix(
    "index",
    "x[:, torch.tensor([5, 0, 0])]",
    "fields[:, torch.tensor([4, 1]), torch.tensor([0, 6])]",
)
matrix("index_select", "table.index_select(0, id)")
add("index_select", "x.index_select(-1, torch.tensor([5, 0, 0]))")

# Views, casts and joins.
each("contiguous", matrix, "(fields + 1).transpose(1, 2).contiguous()")
each("detach clone", add, "(x + y).OP()")
add("to", "x.long()", "a.float()")
matrix("to", "i.float()", "i.int()", "i32.long()", "x.to(torch.bool)")
add("type_as", "i.type_as(x)")
each("view reshape", matrix, "fields.OP(-1, W, 5)", "fields.OP(fields.size(0), 5 * W)")
each("view reshape", history, "x.OP(x.size(0), x.size(1), W, 1)")
history("reshape", f"{LINEAR}(x.reshape(-1, W), square).reshape(x.size(0), x.size(1), W)")
each("view_as reshape_as", add, "x.unsqueeze(-1).OP(y)")
matrix("unflatten", "fields.flatten(1).unflatten(1, [W, 5])")
matrix("flatten", "fields.transpose(1, 2).flatten(1)")
history("flatten", "torch.stack([x, y], 2).flatten(2)")
add("squeeze", "x.sum(-1, True).squeeze(-1)")
matrix("squeeze", "x.view(-1, 1, W, 1).squeeze([1, 3])")
add("unsqueeze", "x.unsqueeze(-1) * y[..., :2].unsqueeze(-2)")
matrix("transpose", "fields.transpose(1, 2)")
history("transpose", "x.transpose(1, 2).sum(2)")
matrix("t", "(square @ x.t()).t()")
matrix("mT", "fields.mT")
matrix("permute", "fields.permute(0, 2, 1)")
history("permute", "x.permute(0, 2, 1).softmax(2).permute(0, 2, 1)")
add("slice", "x[..., 1:-1]", "x[..., ::2]")
add("select", "x.select(-1, 3)")
add("narrow", "x.narrow(-1, 2, 4)")
add("split", "x.split(W - 2, -1)[1]")
add("split_with_sizes", "x.split_with_sizes([2, W - 2], -1)[1]")
add("chunk", "x.chunk(2, -1)[1]")
matrix("unbind", "fields.unbind(1)[3]")
each("expand broadcast_to", matrix, "user.OP([x.size(0), W]) + x")
each("expand broadcast_to", history, "item.unsqueeze(1).OP([-1, x.size(1), -1]) + x")
add("expand_as", "y[..., :1].expand_as(x)")
each("tile repeat", matrix, "x.OP([1, 3])", "user.OP([x.size(0), 1]) + x")
each("tile repeat", history, "item.unsqueeze(1).OP([1, x.size(1), 1]) + x")
add("repeat_interleave", "x.repeat_interleave(3, -1)")
matrix("repeat_interleave", "user.repeat_interleave(x.size(0), 0) + x")
history("cat", "torch.cat([x, y + 1, x], 2)")
matrix("cat", "torch.cat([fields, x.unsqueeze(1)], 1)")
each("concat concatenate", matrix, "torch.OP([fields, x.unsqueeze(1)], 1)")
add("stack", "torch.stack([x, y], -1)", "torch.stack([i, j], -2)")
matrix("recfuse::regroup", "torch.cat([(x + 1)[:, 2:5], y * 3, (x + 1)[:, :2]], 1)")

# Sizes and constants.
history("size", "(x + 1).sum(1) / (x + 1).size(1)")
matrix("len", "(x + 1).view(len(x + 1), W, 1)")
matrix("numel", "torch.embedding_bag(table, ids.reshape(-1), torch.arange(0, ids.numel(), 3))[0]")
matrix("dim", "x.unsqueeze((x + 1).dim())")
matrix("prim::device", "x + torch.ones([x.size(0), 1], device=(x + 1).device)")
matrix("prim::dtype", "i.to((x + 1).dtype)")
each("Int prim::NumToTensor", add, "(x + 1).view((x + 1).size(0), -1, 1, W)", traced=True)
history("ScalarImplicit", "x * torch.arange((x + 1).size(1)).unsqueeze(1)", traced=True)
matrix("floor_divide", "(x + 1).view(x.size(0), (x + 1).size(1) // W, W)", traced=True)
each("zeros ones", add, "torch.where(a, x, torch.OP(x.size()))")
add("full", "torch.where(a, x, torch.full(x.size(), 0.3))")
each("new_zeros new_ones", add, "torch.where(a, x, x.OP(x.size()))")
add("new_full", "torch.where(a, x, x.new_full(x.size(), 0.3))")
each("zeros_like ones_like", add, "torch.where(a, x, torch.OP(y))")
add("full_like", "torch.where(a, x, torch.full_like(y, 0.3))")
history("arange", "x * (torch.arange(x.size(1)) < lengths.unsqueeze(1)).unsqueeze(2)")

for name in ("linear_dynamic_fp16", "linear_relu_dynamic_fp16"):
    add(f"quantized::{name}", "torch.ops.quantized.OP(deep, packed)", empty=False)

# They need a tolerance, so test_precision.py has them.
APPROXIMATE = ["quantized::linear_dynamic", "quantized::linear_relu_dynamic"]

# Rows that no program need name, each with the reason. Their cases still run in the steps.
NOT_CALLED = {
    "aten::tensor": "the specializer folds it, if it knows the dtype",
    "aten::clip": "TorchScript renames it to aten::clamp",
    "aten::concat": "TorchScript renames it to aten::cat",
    "aten::concatenate": "TorchScript renames it to aten::cat",
    "aten::multiply": "TorchScript renames it to aten::mul",
    "aten::true_divide": "TorchScript renames it to aten::div",
    "aten::dim": "the specializer folds it, since samples show the rank",
}
