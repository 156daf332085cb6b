"""The child process in which `--runtime flower` trains, on Flower's Ray simulation."""

import logging
import os
import sys

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation

from fl_naf.comparison.flower_app import client_app_for
from fl_naf.comparison.pipeline import quiet_server
from fl_naf.comparison.training import train_models
from fl_naf.runs import Run
from fl_naf.simulation.local_grid import core_count
from fl_naf.simulation.offline import serve_parent


def _simulate(folder: str) -> None:
    run = Run.open(folder)
    workers = run.config.workers or core_count()
    server_app, finished = ServerApp(), []

    @server_app.main()
    def main(grid: Grid, context: Context) -> None:
        train_models(run, grid)
        finished.append(True)

    gpus = 1 / workers if run.config.device.startswith("cuda") else 0.0
    attached = os.environ["RAY_ADDRESS"] != "local"  # A cluster decides its own size.
    # The function is deprecated, but `flwr run` exits 0 when the ServerApp fails.
    logging.getLogger("flwr").addFilter(lambda record: "DEPRECATED" not in str(record.msg))
    with quiet_server():
        run_simulation(
            server_app,
            client_app_for(lambda _: folder),
            num_supernodes=workers,
            backend_config={
                "client_resources": {"num_cpus": 1, "num_gpus": gpus},
                "init_args": {} if attached else {"num_cpus": workers},
            },
        )
    if not finished:
        raise RuntimeError("Flower's simulation ended before the training did.")


if __name__ == "__main__":
    serve_parent(lambda: _simulate(sys.argv[1]))
