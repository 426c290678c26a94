"""The CPUs that code can be generated for, and the detection of the host's."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from oarlock.schedule.target import Target


def _triple(architecture: str) -> str:
    """The host's system, on a given architecture."""
    return f"{architecture}-{llvm.get_process_triple().partition('-')[2]}"


TARGETS = {
    "sse2": Target(_triple("x86_64"), "x86-64", "", 16, 16),
    "avx2": Target(_triple("x86_64"), "x86-64-v3", "", 32, 16),
    "avx512": Target(_triple("x86_64"), "x86-64-v4", "", 64, 32, 1024 * 1024),
    "neon": Target(_triple("aarch64"), "generic", "+neon", 16, 32),
}


@cache
def host_families() -> list[str]:
    """The names in `TARGETS` that this machine runs, the best last."""
    if not llvm.get_process_triple().startswith("x86_64"):
        return ["neon"]
    features = llvm.get_host_cpu_features()
    needs = {"sse2": ["sse2"], "avx2": ["avx2", "fma"], "avx512": ["avx512vl", "avx512bw"]}
    return [name for name, flags in needs.items() if all(map(features.get, flags))]


def _host_cache_bytes() -> int | None:
    """The size of the L2 cache, where Linux tells. Cores that have more tend to share it."""
    with suppress(OSError, ValueError):
        text = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return 1024 * min(max(int(text.strip().removesuffix("K")), 256), 2048)
    return None


@cache
def host_target() -> Target:
    family = TARGETS[host_families()[-1]]
    return Target(
        llvm.get_process_triple(),
        llvm.get_host_cpu_name(),
        llvm.get_host_cpu_features().flatten(),
        family.vector_bytes,
        family.registers,
        _host_cache_bytes() or family.cache_bytes,
        os.environ.get("OARLOCK_CHECKED") == "2",
    )


def chosen_target() -> Target:
    """The host, or the lesser CPU that `OARLOCK_CPU` names."""
    name = os.environ.get("OARLOCK_CPU")
    if not name:
        return host_target()
    if name not in host_families():
        raise ValueError(f"OARLOCK_CPU is {name!r}, but this machine runs {host_families()}")
    return replace(TARGETS[name], is_guarded=host_target().is_guarded)
