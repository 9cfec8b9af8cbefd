"""The CPU's vector registers, and compiling for them."""

import ctypes
import os
import platform
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding as llvm

from dien_batch._errors import DienError

Axes = tuple[str | int, ...]
"""The shape of a kernel's input or output. A name is a dynamic axis, and the first is "users"."""
AXES = "users", "steps", "candidates"
# For each value of DIEN_BATCH_VECTORS: LLVM's name of a CPU, and the feature that it requires.
_RESTRICTIONS = {"avx2": ("x86-64-v3", "avx2"), "sse": ("x86-64", "sse2")}
_CACHE_LINE = 64
_compiling = threading.Lock()


@dataclass(frozen=True)
class Target:
    """A kind of CPU, by LLVM's names, and its vector registers."""

    cpu: str
    features: str
    registers: int
    floats: int
    """How many fit in one register."""

    @classmethod
    def of_this_machine(cls) -> "Target":
        """The environment variable DIEN_BATCH_VECTORS limits an x86 CPU to older instructions."""
        features, wanted = llvm.get_host_cpu_features(), os.environ.get("DIEN_BATCH_VECTORS")
        if wanted:
            cpu, feature = _RESTRICTIONS.get(wanted, ("", ""))
            if not features.get(feature):
                raise DienError(
                    f"DIEN_BATCH_VECTORS is {wanted!r}. Unset it, or choose avx2 or sse on a CPU "
                    "that has them."
                )
            return cls(cpu, "", 16, 8 if wanted == "avx2" else 4)
        registers, floats = 32 if platform.machine() in ("aarch64", "arm64") else 16, 4
        if features.get("avx512f"):
            registers, floats = 32, 16
        elif features.get("avx"):
            floats = 8
        return cls(llvm.get_host_cpu_name(), features.flatten(), registers, floats)

    @property
    def lanes(self) -> int:
        """The users in a block. They fill two registers, so each loaded weight is used twice."""
        return 2 * self.floats

    def tile(self, outputs: int) -> int:
        """How many outputs of a matrix product to accumulate at once.

        They may fill three quarters of the registers. The size that leaves the fullest last tile
        is chosen, since a small tile stalls on the latency of its own additions.
        """
        most = self.registers * 3 // 4 // 2
        return min(range(most, most // 2, -1), key=lambda tile: -outputs % tile)


class Kernel:
    """A compiled function from arrays to arrays. It releases the GIL, and threads may share it.

    Args:
        source: the LLVM IR of a function `run`, as `Program` writes it.
        scratch: its working memory, in floats: a fixed amount, and an amount for each step.
    """

    def __init__(
        self,
        source: str,
        target: Target,
        inputs: Mapping[str, Axes],
        outputs: Mapping[str, Axes],
        weights: np.ndarray,
        scratch: tuple[int, int],
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self._weights, self._scratch_size, self._thread = weights, scratch, threading.local()
        with _compiling:
            address = _compile(source, target).get_function_address("run")
        arguments = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * len(AXES)
        self._run = ctypes.CFUNCTYPE(None, *arguments)(address)

    def __call__(self, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        inputs, sizes = [], dict[str | int, int]()
        for name, axes in self.inputs.items():
            inputs.append(array := np.ascontiguousarray(values[name], np.float32))
            for axis, size in zip(axes, array.shape, strict=True):
                # Machine code checks no bounds.
                if size != sizes.setdefault(axis, axis if isinstance(axis, int) else size):
                    raise ValueError(f"{name} has the shape {array.shape}, and not {axes}")
        outputs = {
            name: np.empty([sizes[x] if isinstance(x, str) else x for x in axes], np.float32)
            for name, axes in self.outputs.items()
        }
        addresses = np.array([x.ctypes.data for x in (*inputs, *outputs.values())], np.uintp)
        arrays = addresses, self._weights, self._scratch(sizes.get("steps", 0))
        self._run(*(x.ctypes.data for x in arrays), *(sizes.get(axis, 0) for axis in AXES))
        return outputs

    def _scratch(self, steps: int) -> np.ndarray:
        """Working memory, aligned to a cache line. Each thread reuses one, to avoid page faults."""
        size = self._scratch_size[0] + steps * self._scratch_size[1]
        if len(getattr(self._thread, "scratch", ())) < size:
            spare = np.zeros(size + _CACHE_LINE, np.float32)
            self._thread.scratch = spare[-spare.ctypes.data % _CACHE_LINE // spare.itemsize :]
        return self._thread.scratch


@cache
def _compile(source: str, target: Target) -> Any:
    """Cached: the source has no weights in it, so models of one shape mostly share their code."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.check_jit_execution()
    # MCJIT reads only ELF objects on Windows.
    triple = llvm.get_default_triple() + ("-elf" if os.name == "nt" else "")
    # The small code model loads a constant where it is used, instead of spilling it to the stack.
    machine = llvm.Target.from_triple(triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small", jit=True
    )
    # No optimization pass runs: LLVM only selects instructions and allocates registers.
    module = llvm.parse_assembly(source)
    module.verify()
    # llvmlite's memory manager keeps the constants near the code, which that code model needs.
    compiled = llvm.create_mcjit_compiler(module, machine, use_lmm=True)
    compiled.finalize_object()
    return compiled
