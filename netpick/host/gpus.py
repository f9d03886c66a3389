"""Counts the GPUs that this process may use, without initializing CUDA."""

import glob
import os
from collections.abc import Mapping

_VISIBLE_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def count_visible_gpus(environ: Mapping[str, str]) -> int:
    """Return the GPU count from a device list in `environ`, else from Slurm's variables, else from /dev."""
    for name in (*_VISIBLE_DEVICE_VARIABLES, "SLURM_STEP_GPUS"):
        if name in environ:
            return sum(device.strip() not in ("", "-1") for device in environ[name].split(","))
    slurm_count = environ.get("SLURM_GPUS_ON_NODE", "").strip()
    if slurm_count.isdecimal():
        return int(slurm_count)
    amd_devices = glob.glob("/dev/dri/renderD*") if os.path.exists("/dev/kfd") else []
    return len(glob.glob("/dev/nvidia[0-9]*") or amd_devices)
