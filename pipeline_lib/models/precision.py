"""Mixed precision: the dtype that a precision key means on a device."""

import torch

from pipeline_lib.models.optimizations.policy import encoding_precision, training_precision

CPU = torch.device("cpu")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def training_dtype(precision: str, device: torch.device) -> torch.dtype:
    return _DTYPES[training_precision(precision, device.type == "cuda", has_bf16(device))]


def encoding_dtype(precision: str, device: torch.device) -> torch.dtype:
    return _DTYPES[encoding_precision(precision, device.type == "cuda", has_bf16(device))]


def has_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def allow_tf32(allowed: bool) -> None:
    """For this process. Left alone, torch rounds fp32 convolutions on a GPU, but not fp32 matmuls."""
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, each in _DTYPES.items() if each == dtype)
