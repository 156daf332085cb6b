"""What a run was trained with: versions and the device. It names no host, user or path."""

import platform
from importlib.metadata import version

import torch

from fl_naf.clients.devices import host_devices
from fl_naf.runs.settings import Settings
from fl_naf.simulation.local_grid import core_count

_PACKAGES = ("fl-naf", "flwr", "torch", "numpy", "scipy", "dp-accounting")
Environments = tuple[dict[str, str], ...]


def environment(settings: Settings) -> dict[str, str]:
    """This process's versions, and the device that `settings` choose here."""
    gpus = [torch.cuda.get_device_name(gpu) for gpu in host_devices(settings.device)]
    device = ", ".join(gpus) or f"CPU ({platform.machine()}, {core_count()} cores)"
    return {
        **{package: version(package) for package in _PACKAGES},
        "python": platform.python_version(),
        "system": platform.system(),
        "device": f"Ray, driven from {device}" if settings.runtime == "flower" else device,
    }


def with_environment(earlier: Environments, settings: Settings) -> Environments:
    """The environments that have trained a run so far, and this one if it is new."""
    return earlier if (here := environment(settings)) in earlier else (*earlier, here)
