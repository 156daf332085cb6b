"""The comparison as a Flower app, for `flwr run .` in the checkout."""

from functools import lru_cache
from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fl_naf import wire
from fl_naf.comparison.pipeline import compare
from fl_naf.comparison.training import run_client_app
from fl_naf.progress import show_progress
from fl_naf.report.formats import render
from fl_naf.runs import Run

__all__ = ["client_app", "server_app"]

client_app, server_app = ClientApp(), ServerApp()


@client_app.query(wire.WHO.removeprefix("query."))
def who(message: Message, context: Context) -> Message:
    """Answer as a host of every unit."""
    return Message(RecordDict({wire.REPORT: ConfigRecord()}), reply_to=message)


@client_app.train()
def train(message: Message, context: Context) -> Message:
    """Train for the run in `out`, which exists only once the server has begun it."""
    return _opened(str(context.run_config["out"]))(message, context)


@lru_cache(maxsize=1)
def _opened(folder: str) -> ClientApp:
    return run_client_app(Run.open(folder, trust_code=True))


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    """Compare, with the run config's `data`, `out` and `config`, and print the table."""
    data, out, config = (str(context.run_config[key]) for key in ("data", "out", "config"))
    show_progress()
    rows = compare(data or None, out, config or None, grid=grid)
    print(f"The report is {Path(out).resolve() / 'report.html'}")
    print(render(rows, brief=True))
