"""Sequential models that no pass was designed for, to show how far the passes carry."""

from collections.abc import Callable
from typing import Any

from tools.models import sequence_models as base
from tools.models.sequence_models import HISTORY, WIDTH, Case


def recbole_narm() -> Case:
    sizes = {"embedding_size": WIDTH, "hidden_size": 128, "n_layers": 1}
    return base.recbole_full_sort(
        base.recbole("sequential", "NARM", dropout_probs=[0.25, 0.5], **sizes)
    )


def recbole_stamp() -> Case:
    return base.recbole_full_sort(base.recbole("sequential", "STAMP", embedding_size=WIDTH))


def recbole_core() -> Case:
    options: dict[str, Any] = {
        "dnn_type": "trm",
        "sess_dropout": 0.2,
        "item_dropout": 0.2,
        "temperature": 0.07,
    }
    return base.recbole_full_sort(
        base.recbole_transformer("CORE", HISTORY, embedding_size=WIDTH, **options)
    )


def recbole_lightsans() -> Case:
    return base.recbole_full_sort(base.recbole_transformer("LightSANs", HISTORY, k_interests=5))


def rechub_gru4rec() -> Case:
    from torch_rechub.models.matching import GRU4Rec

    features = base.rechub_fields(base.PROFILE), [base.rechub_history()], base.rechub_item()
    return base.rechub_retrieval(GRU4Rec(*features, [], {"dims": [256, 128, WIDTH]}))


def rectools_sasrec() -> Case:
    with base.rectools_networks():
        from rectools.models.nn.transformers.sasrec import SASRecTransformerLayers

    layers = SASRecTransformerLayers(2, WIDTH, 2, 0.2)
    model = base.rectools_retrieval(
        layers, scales=False, use_causal_attn=True, use_key_padding_mask=True
    )
    return Case(model, lambda draw: {"x": draw.history(pad_left=True)})


MORE_CASES: dict[str, Callable[[], Case]] = {
    each.__name__: each
    for each in (
        recbole_narm,
        recbole_stamp,
        recbole_core,
        recbole_lightsans,
        rechub_gru4rec,
        rectools_sasrec,
    )
}
