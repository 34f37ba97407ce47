"""More models of the same public libraries. The passes were written without a look at these."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from tools.models.public_models import (
    AVAZU_SPARSE,
    CRITEO_DENSE,
    CRITEO_SPARSE,
    VOCAB,
    WIDTH,
    Case,
    columns,
    criteo_dict,
    deepctr_criteo,
    ids,
    rechub_features,
)

TOWER = {"dims": [256, 128]}


def rechub_dcn_v2() -> Case:
    from torch_rechub.models.ranking import DCNv2

    sparse, dense = rechub_features(CRITEO_SPARSE, CRITEO_DENSE)
    return Case(DCNv2(dense + sparse, 3, TOWER, use_low_rank_mixture=False), criteo_dict)


def rechub_ple() -> Case:
    from torch_rechub.models.multi_task import PLE

    sparse, _ = rechub_features(AVAZU_SPARSE)
    model = PLE(sparse, ["classification"] * 2, 2, 2, 1, {"dims": [64]}, [{"dims": [32]}] * 2)
    return Case(model, lambda batch: columns(AVAZU_SPARSE, [], batch))


def torchfm(module: str, model: str, *settings: Any) -> Case:
    made = getattr(import_module(f"torchfm.model.{module}"), model)([VOCAB] * 22, WIDTH, *settings)
    return Case(made, lambda batch: ids(batch, 22))


MORE_CASES: dict[str, Callable[[], Case]] = {
    "rechub_dcn_v2": rechub_dcn_v2,
    "rechub_ple": rechub_ple,
    "deepctr_dcn": partial(deepctr_criteo, "DCN"),
    "deepctr_autoint": partial(deepctr_criteo, "AutoInt"),
    "deepctr_xdeepfm": partial(deepctr_criteo, "xDeepFM", cin_layer_size=(32, 32)),
    # It drops out in eval mode too.
    "torchfm_afm": partial(torchfm, "afm", "AttentionalFactorizationMachineModel", 16, (0, 0)),
    "torchfm_pnn": partial(torchfm, "pnn", "ProductNeuralNetworkModel", (128, 64), 0.2),
    "torchfm_nfm": partial(torchfm, "nfm", "NeuralFactorizationMachineModel", (64,), (0.2, 0.2)),
}
