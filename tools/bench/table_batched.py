"""FBGEMM's table-batched inference module, and the same work without the module."""

from typing import Any, Optional

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor, nn


def empty_tables(count: int, rows: int, width: int, row_type: SparseType, **options: Any) -> Any:
    tables = IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", rows, width, row_type, EmbeddingLocation.HOST)] * count,
        device="cpu",
        output_dtype=SparseType.FP32,
        **options,
    )
    tables.initialize_weights()
    return tables


class BareOps(nn.Module):
    """Only the module's bounds check and lookup, on its own memory. Freezing leaves no more."""

    def __init__(self, tables: Any) -> None:
        super().__init__()
        self.checks = tables.bounds_check_mode_int != BoundsCheckMode.NONE.value
        self.check_mode, self.warning = tables.bounds_check_mode_int, torch.zeros(1).long()
        self.row_counts, self.rows, self.no_rows = (
            tables.rows_per_table,
            tables.weights_host,
            tables.weights_uvm,
        )
        self.placements, self.starts = tables.weights_placements, tables.weights_offsets
        self.row_types, self.columns = tables.weights_tys, tables.D_offsets
        self.total_width, self.alignment = tables.total_D, tables.row_alignment
        self.widest = [
            getattr(tables, f"max_{name}_D")
            for name in ("int2", "int4", "int8", "float16", "float32")
        ]
        self.pooling, self.output_type = int(tables.pooling_mode), tables.output_dtype

    def forward(self, ids: Tensor, offsets: Tensor, weights: Optional[Tensor] = None) -> Tensor:
        if self.checks:
            torch.ops.fbgemm.bounds_check_indices(
                self.row_counts, ids, offsets, self.check_mode, self.warning, weights
            )
        return torch.ops.fbgemm.int_nbit_split_embedding_codegen_lookup_function(
            dev_weights=self.rows,
            uvm_weights=self.no_rows,
            weights_placements=self.placements,
            weights_offsets=self.starts,
            weights_tys=self.row_types,
            D_offsets=self.columns,
            total_D=self.total_width,
            max_int2_D=self.widest[0],
            max_int4_D=self.widest[1],
            max_int8_D=self.widest[2],
            max_float16_D=self.widest[3],
            max_float32_D=self.widest[4],
            indices=ids,
            offsets=offsets,
            pooling_mode=self.pooling,
            indice_weights=weights,
            output_dtype=self.output_type,
            row_alignment=self.alignment,
        )
