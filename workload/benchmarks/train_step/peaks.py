"""GPUs' peak TFLOP/s without sparsity, from NVIDIA's data sheets."""

import re

# By a pattern of the device's name; the first match wins.
_PEAKS: dict[str, dict[str, float]] = {
    r"MIG": {},
    r"GB200": {"fp32": 80, "tf32": 1250, "bf16": 2500, "fp16": 2500},
    r"\bB200": {"fp32": 75, "tf32": 1125, "bf16": 2250, "fp16": 2250},
    r"H[12]00 NVL": {"fp32": 60, "tf32": 417, "bf16": 835, "fp16": 835},
    r"H100 PCIe": {"fp32": 51, "tf32": 378, "bf16": 756, "fp16": 756},
    r"H[12]00": {"fp32": 67, "tf32": 494, "bf16": 989, "fp16": 989},
    r"\bA100\b": {"fp32": 19.5, "tf32": 156, "bf16": 312, "fp16": 312},
    r"\bL40S\b": {"fp32": 91.6, "tf32": 183, "bf16": 362, "fp16": 362},
    r"\bL4\b": {"fp32": 30.3, "tf32": 60, "bf16": 121, "fp16": 121},
    r"\bT4\b": {"fp32": 8.1, "fp16": 65},
    r"V100-SXM2": {"fp32": 15.7, "fp16": 125},
}


def peak_tflops(device_name: str, precision: str, has_convolutions: bool) -> float | None:
    peaks = next((peaks for name, peaks in _PEAKS.items() if re.search(name, device_name)), {})
    # torch runs float32 convolutions as TF32 wherever the GPU has it.
    return peaks.get("tf32" if precision == "fp32" and has_convolutions and "tf32" in peaks else precision)
