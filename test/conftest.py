import os

import fbgemm_gpu  # noqa: F401
import pytest
import torch

import recfuse
from tools.models.rankers import RANKERS
from tools.models.workloads import WORKLOADS, write

pytest.register_assert_rewrite("support")
torch.ops.load_library(str(recfuse.fb_library_path()))
torch.set_num_threads(1)
# The profiler would log each start and stop, and bury the report of a failure.
os.environ["KINETO_LOG_LEVEL"] = "6"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def workload_file(tmp_path_factory):
    """Exports a workload or a ranker once. Its requests are beside it, in NAME.requests.pt."""
    folder = tmp_path_factory.mktemp("workloads")

    def export(name):
        if not (folder / f"{name}.pt").exists():
            write(name, (WORKLOADS | RANKERS)[name], folder)
        return folder / f"{name}.pt"

    return export
