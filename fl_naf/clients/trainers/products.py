"""The matrix products of a linear layer, from whichever CPU library is quickest at them.

PyTorch's own `mm` is MKL, which leaves half of an AMD core's AVX-512 unused. The choice here
follows from what the processor and the libraries report and never from a timing, so one machine
gives the same bits on every run. All arrays are C-contiguous; a weight is [outputs, inputs].
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from scipy.linalg import blas
from threadpoolctl import threadpool_info
from torch import from_numpy
from torch.nn.functional import linear

_AVX512_KERNELS = {"SkylakeX", "Cooperlake", "SapphireRapids"}


class Products:
    """SciPy's BLAS for many rows. For a few it spends its time packing the weight, so PyTorch's."""

    def forward(self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray, out: np.ndarray) -> None:
        """out = x @ weight.T + bias"""
        out[:] = bias
        _gemm(x)(1.0, weight.T, x.T, 1.0, out.T, trans_a=True, overwrite_c=True)

    def backward(self, g: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
        """out = g @ weight"""
        _gemm(g)(1.0, weight.T, g.T, 0.0, out.T, overwrite_c=True)

    def outer(self, g: np.ndarray, x: np.ndarray, out: np.ndarray, *, add: bool) -> None:
        """out = g.T @ x, or out += g.T @ x"""
        _gemm(g)(1.0, x.T, g.T, float(add), out.T, trans_b=True, overwrite_c=True)

    def thin_forward(self, x: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
        """out += x @ weight.T, for a few rows"""
        from_numpy(out).addmm_(from_numpy(x), from_numpy(weight.T))

    def thin_backward(self, g: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
        """out += g @ weight, for a few rows"""
        from_numpy(out).addmm_(from_numpy(g), from_numpy(weight))


class PanelProducts(Products):
    """For OpenBLAS's AVX-512 kernels, which skip packing for under a million multiplications.

    A thin product is cut into panels of the weight's rows that are each that small.
    """

    def thin_forward(self, x: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
        rows = _panel_rows(len(weight), min(1200 // len(x), 10**6 // x.size))
        panels = weight.reshape(-1, rows, weight.shape[1]).transpose(0, 2, 1)
        product = np.empty_like(out)
        np.matmul(x, panels, out=product.reshape(len(x), -1, rows).transpose(1, 0, 2))
        out += product

    def thin_backward(self, g: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
        rows = _panel_rows(len(weight), 10**6 // out.size)
        panels = weight.reshape(-1, rows, weight.shape[1])
        out += np.matmul(g.reshape(len(g), -1, rows).transpose(1, 0, 2), panels).sum(0)


class OneDnnProducts(Products):
    """Thin products from oneDNN, for float32 on a processor whose AVX-512 the BLAS does not use.

    Only the thin ones, because it compiles and keeps megabytes of code for each number of rows.
    """

    # Below this many multiplications, converting to and from oneDNN's tensors costs more than MKL.
    _WORTHWHILE = 3_000_000

    def thin_forward(self, x: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
        if len(x) * weight.size < self._WORTHWHILE:
            super().thin_forward(x, weight, out)
        else:
            out += linear(from_numpy(x).to_mkldnn(), from_numpy(weight)).to_dense().numpy()

    def thin_backward(self, g: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
        if len(g) * weight.size < self._WORTHWHILE:
            super().thin_backward(g, weight, out)
        else:
            multiply, rows = torch.ops.aten.mkldnn_linear_backward_input, from_numpy(g).to_mkldnn()
            out += multiply(out.shape, rows, from_numpy(weight)).to_dense().numpy()


def quickest(dtype: np.dtype) -> Products:
    """The products to use in this process."""
    kernels = {pool.get("architecture") for pool in threadpool_info() if pool["user_api"] == "blas"}
    if kernels and kernels <= _AVX512_KERNELS:
        return PanelProducts()
    held_back = "Haswell" in kernels and torch.backends.cpu.get_cpu_capability() == "AVX512"
    if held_back and dtype == np.float32 and torch.backends.mkldnn.is_available():
        return OneDnnProducts()
    return Products()


def _gemm(like: np.ndarray) -> Callable[..., object]:
    return blas.sgemm if like.dtype == np.float32 else blas.dgemm


@cache
def _panel_rows(rows: int, at_most: int) -> int:
    """The largest divisor of `rows` up to `at_most`. A whole weight if only slivers would do."""
    return max((size for size in range(16, at_most + 1) if rows % size == 0), default=rows)
