"""Serves released.py with one build. It uses only what each release of the package has."""

import logging
import os
import sys
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import torch

import recfuse
from tools.bench.lineup import TOLERANCE
from tools.bench.timing import WARM_UP_CALLS


class Server:
    def library(self) -> Path:
        return recfuse.serving_library_path()

    def rewrite(self, model: Path, samples: Path) -> None:
        self.original = torch.jit.load(model)
        self.predictor = recfuse.Predictor(recfuse.optimize(self.original, torch.load(samples)))

    def check(self, request: Path) -> None:
        """Takes the request that time() will serve."""
        self.arguments = torch.load(request)
        expected = self.original(*self.arguments)
        for _ in range(WARM_UP_CALLS):
            answer = self.predictor(*self.arguments)
            torch.testing.assert_close(answer, expected, rtol=TOLERANCE, atol=TOLERANCE)

    def time(self, calls: int) -> list[float]:
        return self.predictor.time(*self.arguments, calls=calls)


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    # Both workers take the same core, since cores differ in speed from moment to moment.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    server, connection = Server(), Connection(int(sys.argv[1]))
    with suppress(EOFError):
        while True:
            method, arguments = connection.recv()
            connection.send(getattr(server, method)(*arguments))


if __name__ == "__main__":
    main()
