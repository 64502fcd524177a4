"""The device that PyTorch's tests and benchmarks run on: the accelerator, if there is one."""

import torch

DEVICE = str(torch.accelerator.current_accelerator()) if torch.accelerator.is_available() else "cpu"


def device_name() -> str:
    return torch.cuda.get_device_name() if DEVICE == "cuda" else DEVICE


def wait() -> None:
    torch.get_device_module(DEVICE).synchronize()
