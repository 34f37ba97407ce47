"""Requests as people save them."""

import enum
import json
import pickle
import struct
from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import Tensor

import recfuse
from support.rewriting import as_module

X = torch.arange(6.0).view(2, 3)
Request = namedtuple("Request", "fields now")


@dataclass
class Record:
    x: Tensor


class Colour(enum.Enum):
    RED = 1


def tells_its_request(self, fields: dict[str, Tensor], now: int = 0):
    raise RuntimeError(str(now) + " " + str(fields.keys()) + " " + str(float(fields["b"].sum())))


def as_the_model_sees(requests):
    model = as_module(tells_its_request)
    with pytest.raises(RuntimeError, match="every request raises") as error:
        recfuse.verify(model, model, requests)
    return str(error.value)


def saved(folder, value, **options):
    torch.save(value, folder / "requests.pt", **options)
    return folder / "requests.pt"


@pytest.mark.parametrize("bits", [7, 15, 31, 32, 39, 40, 47, 55, 56, 63])
def test_integers_of_any_size(tmp_path, bits):
    for now in (2**bits - 1, -(2**bits)):
        assert f" {now} " in as_the_model_sees(saved(tmp_path, [({"b": X}, now)]))


FIELDS = {"a": X[:, :1], "b": X[1]}
FORMS = {
    "OrderedDict": [(OrderedDict(FIELDS), 5)] * 2,
    "defaultdict": [(defaultdict(list, FIELDS), 5), (defaultdict(list, FIELDS), 5)],
    "defaultdict of none": [(defaultdict(None, FIELDS), 5)],
    "named tuples": [Request(FIELDS, 5), Request(OrderedDict(FIELDS), 5)],
    "lone named tuple": Request(FIELDS, 5),
    "by name": [{"now": 5, "fields": FIELDS}],
    "parameters": [({key: torch.nn.Parameter(each) for key, each in FIELDS.items()}, 5)],
    "many": [(OrderedDict(FIELDS), 5) for _ in range(300)],
}


@pytest.mark.parametrize("form", FORMS)
def test_containers_give_what_clean_ones_do(tmp_path, form):
    clean = as_the_model_sees([(FIELDS, 5)])
    assert "5 [a, b] 12." in clean
    assert as_the_model_sees(saved(tmp_path, FORMS[form])) == clean
    assert as_the_model_sees(FORMS[form]) == clean


def write_safetensors(file):
    header = json.dumps({"x": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).encode()
    file.write(struct.pack("<Q", len(header)) + header + b"\0")


OTHERS = {
    "numpy .npz": lambda file: np.savez(file, x=X.numpy()),
    "numpy .npy": lambda file: np.save(file, X.numpy()),
    "is JSON": lambda file: file.write(b'\xef\xbb\xbf [{"x": [1]}]\r\n'),
    "safetensors": write_safetensors,
    "old format": lambda file: torch.save([(X,)], file, _use_new_zipfile_serialization=False),
    "bare pickle": lambda file: pickle.dump([(1,)], file),
    "pickle_protocol=4": lambda file: torch.save([(X,)], file, pickle_protocol=4),
    "numpy value": lambda file: torch.save([({"b": X.numpy()},)], file),
    "scalars with .item": lambda file: torch.save([({"b": X}, np.int64(3))], file),
    "past the int64": lambda file: torch.save([({"b": X}, 2**63)], file),
    "Record": lambda file: torch.save([Record(X)], file),
    "Colour": lambda file: torch.save([({"b": X}, Colour.RED)], file),
    "is a model": lambda file: torch.jit.save(as_module(tells_its_request), file),
    "is empty": lambda file: None,
}


@pytest.mark.parametrize("cause", OTHERS)
def test_anything_else_is_named(tmp_path, cause):
    with (tmp_path / "requests").open("wb") as file:
        OTHERS[cause](file)
    with pytest.raises(RuntimeError) as error:
        recfuse.explain(as_module(tells_its_request), tmp_path / "requests")
    assert cause in str(error.value).removeprefix(str(tmp_path))
    assert "damaged" not in str(error.value)


def test_unknown_argument_is_an_error(tmp_path):
    def scales(self, x: Tensor, scale: float = 1.0):
        return x * scale

    requests = [{"x": X, "scael": 2.0}]
    for given in (requests, saved(tmp_path, requests)):
        with pytest.raises(RuntimeError, match="no argument 'scael'"):
            recfuse.explain(as_module(scales), given)


def test_numpy_value_in_memory_is_named():
    with pytest.raises(TypeError, match="numpy ndarray"):
        recfuse.explain(as_module(tells_its_request), [({"b": X.numpy()},)])
