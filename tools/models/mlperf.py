"""The layers and bags of MLPerf's DLRM-v2, in TorchRec's own code, with random weights.

    case = dlrm_v2()

Tables stop at `most_rows`; the benchmark's own have up to 40 million. It is no MLPerf result.
"""

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.models.dlrm import DLRM_DCN

from tools.models.public_models import CRITEO_SPARSE, Case, ServedDlrm, randomize

ROWS = [
    *(40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10),
    *(2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36),
]
BAGS = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]


def dlrm_v2(most_rows: int = 20000) -> Case:
    torch.manual_seed(0)
    rows = [min(count, most_rows) for count in ROWS]
    tables = [
        EmbeddingBagConfig(name=name, embedding_dim=128, num_embeddings=n, feature_names=[name])
        for name, n in zip(CRITEO_SPARSE, rows, strict=True)
    ]
    top = [1024, 1024, 512, 256, 1]
    dlrm = DLRM_DCN(EmbeddingBagCollection(tables), 13, [512, 256, 128], top, 3, 512)

    class FixedBags(ServedDlrm):
        """Plain lookups in place of the KeyedJaggedTensor. Right only for the lengths in BAGS."""

        def forward(self, request: dict[str, Tensor]) -> Tensor:
            bags = self.dlrm.sparse_arch.embedding_bag_collection.embedding_bags.values()
            batch = request["dense"].size(0)
            pieces = request["values"].split([size * batch for size in BAGS])
            sparse = [
                nn.functional.embedding(ids.view(-1, size), bag.weight).sum(1)
                for ids, size, bag in zip(pieces, BAGS, bags, strict=True)
            ]
            dense = self.dlrm.dense_arch(request["dense"])
            crossed = self.dlrm.inter_arch(dense, torch.stack(sparse, 1))
            return self.dlrm.over_arch(crossed).sigmoid()

    def request(batch: int) -> dict[str, Tensor]:
        ids = [torch.randint(n, (size * batch,)) for n, size in zip(rows, BAGS, strict=True)]
        lengths = torch.tensor(BAGS).repeat_interleave(batch)
        return {"dense": torch.rand(batch, 13), "values": torch.cat(ids), "lengths": lengths}

    model = ServedDlrm(dlrm).eval()
    randomize(model)
    return Case(model, request, model.script, FixedBags(dlrm).eval())
