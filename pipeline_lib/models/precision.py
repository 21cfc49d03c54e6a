"""What a precision key means on a device."""

import torch

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def training_dtype(precision: str, device: torch.device) -> torch.dtype:
    return _DTYPES.get(precision) or _automatic(device, older_gpu=torch.float16)


def encoding_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Never fp16, in which T5 overflows."""
    return _DTYPES.get(precision) or _automatic(device, older_gpu=torch.float32)


def allow_tf32(allowed: bool) -> None:
    """For this process. Left alone, torch rounds fp32 convolutions on a GPU, but not fp32 products."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, each in _DTYPES.items() if each == dtype)


def _automatic(device: torch.device, older_gpu: torch.dtype) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else older_gpu
