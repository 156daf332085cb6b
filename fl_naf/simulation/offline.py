"""Child processes for Flower and Ray, which contact nothing outside and leave nothing behind."""

import json
import os
import site
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle
import psutil

from fl_naf import progress
from fl_naf.errors import InputError, TrainingError

_JOB, _NEWS = "job.pickle", "news.jsonl"  # In the child's temporary home.
_SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
}


@contextmanager
def offline_environment() -> Iterator[dict[str, str]]:
    """Yield environment variables for child processes that run Flower or Ray.

    They turn off Flower's telemetry, update check and dependency installation, and Ray's usage
    report. Ray also asks cloud metadata addresses where it is, unless the home folder has a
    `ray_bootstrap_config.yaml`, so the child gets a temporary home. Ray stays on loopback unless
    `RAY_ADDRESS` names a cluster. Both libraries read these when imported, so they are for a
    child (`subprocess.run(..., env=environment)`), and this process's own are left alone.
    """
    with tempfile.TemporaryDirectory(prefix="fl-naf-", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
        kept = {
            "HF_HOME": str(cache / "huggingface"),
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_worker_niceness": "0",  # By default its workers starve on a busy machine.
            "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # Its coming default. Unset, it warns.
        }
        if "RAY_ADDRESS" not in os.environ:
            kept |= {"RAY_ADDRESS": "local", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        # Windows finds the home folder by the second name.
        yield {**kept, **os.environ, **_SWITCHES, "HOME": home, "USERPROFILE": home}


def run_offline(module: str, job: object, listener: Callable[[Any], object]) -> None:
    """Run `python -m module`, which calls `serve_parent`, and raise if it fails.

    The child is handed `job`, and `listener` is given whatever it tells, as JSON returns that.
    """
    with offline_environment() as environment:
        problem, news = (Path(environment["HOME"], name) for name in ("problem.txt", _NEWS))
        problem.with_name(_JOB).write_bytes(cloudpickle.dumps(job))
        news.touch()
        environment["FL_NAF_PROBLEM_FILE"] = str(problem)
        environment["FL_NAF_PROGRESS"] = "1" if progress.is_shown() else ""
        # The child leaves when its standard input closes, so also if this process is killed.
        with subprocess.Popen(
            [sys.executable, "-m", module],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=2,
            start_new_session=True,
        ) as child:
            try:
                status = _listen(child, news, listener)
            except BaseException:
                child.communicate()
                raise
        if status:
            reason = problem.read_text() if problem.exists() else f"exit status {status}"
            if status == 2:
                raise InputError(reason)
            raise ChildProcessError(f"Flower's runtime failed: {reason}")


def _listen(child: subprocess.Popen[bytes], news: Path, listener: Callable[[Any], object]) -> int:
    with news.open("rb") as file:
        unread = b""
        while True:
            status = child.poll()
            *lines, unread = (unread + file.read()).split(b"\n")
            for line in lines:
                listener(json.loads(line))
            if status is not None:
                return status
            time.sleep(0.1)


def serve_parent(work: Callable[[Any, Callable[[Any], None]], None]) -> NoReturn:
    """Do `work(job, tell)` in a child of `run_offline`, then end all that this process started."""
    problem = Path(os.environ["FL_NAF_PROBLEM_FILE"])

    def tell(news: object) -> None:
        with problem.with_name(_NEWS).open("a") as file:
            file.write(json.dumps(news) + "\n")

    def watch() -> None:
        os.read(0, 1)
        _leave(1)

    threading.Thread(target=watch, daemon=True).start()
    progress.show_progress(bool(os.environ["FL_NAF_PROGRESS"]))
    try:
        work(cloudpickle.loads(problem.with_name(_JOB).read_bytes()), tell)
    except BaseException as error:
        problem.write_text(str(error))
        if not isinstance(error, InputError | TrainingError | OSError):
            traceback.print_exc()
        _leave(2 if isinstance(error, InputError) else 1)
    _leave(0)


def _leave(status: int) -> NoReturn:
    # Ray starts processes as others die, so look more than once.
    for _ in range(3):
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)
    os._exit(status)
