"""FBGEMM's inference module, with small tables of random rows."""

from contextlib import contextmanager

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)

ROWS = 10


def quantized_tables(specs, rows=ROWS, **options):
    """`specs` are pairs of a width and a row type."""
    tables = IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", rows, width, row_type, EmbeddingLocation.HOST) for width, row_type in specs],
        device="cpu",
        **{"output_dtype": SparseType.FP32} | options,
    )
    tables.initialize_weights()
    for (values, header), (_, row_type) in zip(
        tables.split_embedding_weights(), specs, strict=True
    ):
        if row_type in (SparseType.FP32, SparseType.FP16):
            values.view(row_type.as_dtype()).normal_()
        else:
            values.random_()
        if header is not None:
            header.view(torch.half).normal_()
    return tables


def pruned(specs, by_array, dtype):
    """Tables that keep 6 of their rows."""
    kept = 6
    maps = [(torch.randperm(ROWS) - (ROWS - kept)).clamp_min(-1).to(dtype) for _ in specs]
    tables = quantized_tables(
        specs,
        kept,
        index_remapping=maps,
        use_array_for_index_remapping=by_array,
        indices_dtype=dtype,
    )
    if not by_array:
        # On a CPU the module hashes in a C++ object, and on a GPU in this tensor.
        tables.index_remapping_hash_table_cpu = None
        tables.index_remapping_hash_table = torch.full((len(specs) * 13, 2), -1, dtype=dtype)
        tables.index_remapping_hash_table_offsets = torch.arange(len(specs) + 1) * 13
        torch.ops.fbgemm.pruned_hashmap_insert(
            torch.arange(ROWS, dtype=dtype).repeat(len(specs)),
            torch.cat(maps),
            torch.arange(len(specs) + 1, dtype=dtype) * ROWS,
            tables.index_remapping_hash_table,
            tables.index_remapping_hash_table_offsets,
        )
    return tables


@contextmanager
def fbgemm_calls():
    """A list that, after the block, holds the FBGEMM ops that ran in it, also inside our own."""
    calls = []
    with torch.autograd.profiler.profile() as profile:
        yield calls
    calls.extend(each.name for each in profile.function_events if each.name.startswith("fbgemm::"))
