"""A vLLM plugin for what the stand-in libraries can't do, because it needs a tensor's shape or its values.

The builder copies this file beside the libraries. It runs in vLLM's processes, and imports nothing of oomwatch.
"""

import contextlib
import ctypes
import functools
import math
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

_MIB = 2**20
# Larger tensors hold no values: see SMALL in memory.c.
_KEPT_BYTES = _MIB
# FlashInfer rounds each buffer up to the multicast granularity. This is the H100's, as its start-up logs imply.
_MULTICAST_BYTES = 512 * _MIB
# PyTorch's operations whose result's size depends on their input's values.
_SIZED_BY_VALUES = ("nonzero", "_unique2", "unique_consecutive", "unique_dim", "bincount", "repeat_interleave.Tensor")
# vLLM sizes some buffers by sums that it does on the GPU, such as a hybrid model's by its number of chunks.
_ARITHMETIC = ("add.Tensor", "sub.Tensor", "floor_divide")

_process = ctypes.CDLL(None)
_launch = _process.gpusim_launch
_launch.restype, _launch.argtypes = ctypes.c_bool, [ctypes.c_void_p, ctypes.c_double, ctypes.c_double]


@functools.cache
def install() -> object:
    """Return PyTorch's registration, which the cache keeps alive. A second call does nothing."""
    with _needed_for("this vLLM or PyTorch"):
        _redirect_runtime()
        _replace_triton_launches()
        if int(os.environ["GPUSIM_COUNT"]) > 1 and int(os.environ["GPUSIM_MAJOR"]) >= 9:
            _replace_fused_all_reduce()
        return _replace_operations()


@contextlib.contextmanager
def _needed_for(what: str) -> Iterator[None]:
    """An error in this block is the simulation's, and must not pass for the server's."""
    try:
        yield
    except Exception as error:
        _process.gpusim_unsimulated(f"{what} ({error!r})".encode())
        raise


def _redirect_runtime() -> None:
    """For sleep mode vLLM opens, by its path, the first copy of the runtime that is loaded, such as torchvision's."""
    real_init = ctypes.CDLL.__init__

    def init(library: ctypes.CDLL, name: Any, *arguments: Any, **options: Any) -> None:
        # None is the process itself, where the preloaded stand-in comes first.
        real_init(library, None if "libcudart" in str(name) else name, *arguments, **options)

    ctypes.CDLL.__init__ = init  # type: ignore[method-assign, assignment]


def _on_host(operation: Any, *arguments: Any, **options: Any) -> Any:
    device = next(item.device for item in arguments if torch.is_tensor(item) and item.is_cuda)
    result = operation(*(item.cpu() if torch.is_tensor(item) else item for item in arguments), **options)
    return result.to(device) if torch.is_tensor(result) else tuple(part.to(device) for part in result)


def _sized_by_values(operation: Any, tensor: Any, *arguments: Any, **options: Any) -> Any:
    size = options.get("output_size")
    if size is not None and size != tensor.cpu().sum():
        # The caller knows the size, and the repeats are a kernel's result.
        return tensor.new_zeros(size)
    if tensor.nbytes > _KEPT_BYTES:
        _process.gpusim_unsimulated(f"the size of {operation} on more than 1 MiB".encode())
    return _on_host(operation, tensor, *arguments, **options)


def _arithmetic(operation: Any, left: Any, right: Any, **options: Any) -> Any:
    """Small vectors of integers are really computed. The rest goes to PyTorch's kernel, through its `out` form."""
    dtype, tensors = torch.result_type(left, right), [item for item in (left, right) if torch.is_tensor(item)]
    small = dtype in (torch.int32, torch.int64) and all(
        item.dim() <= 1 and item.nbytes <= _KEPT_BYTES for item in tensors
    )
    if small and not torch.cuda.is_current_stream_capturing():
        # A divisor that a kernel should have written is zero.
        with contextlib.suppress(RuntimeError):
            return _on_host(operation, left, right, **options)
    device = next(item.device for item in tensors if item.is_cuda)
    return operation(left, right, out=torch.empty(0, dtype=dtype, device=device), **options)


def _replace_operations() -> object:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for names, stand_in, home in (
            (_SIZED_BY_VALUES, _sized_by_values, torch.ops.aten),
            (_ARITHMETIC, _arithmetic, torch),
        ):
            for name in names:
                library.impl(name, functools.partial(stand_in, getattr(home, name.partition(".")[0])), "CUDA")
    return library


# Model runner V2 keeps each request's progress on the GPU, and reads back whether a step gave it a token. Without the
# three kernels below, no request would end. They take a kernel's grid and its arguments, by their names in vLLM.


def _values(tensor: Any) -> Any:
    """Return a NumPy array over the tensor's own memory, which is the host's."""
    memory = (ctypes.c_char * (tensor.numel() * tensor.element_size())).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).numpy()


def _write_counts(writes: int, given: dict[str, Any]) -> None:
    """Only tensors with one value for each request are written. The others hold token ids and block numbers."""
    if given.get("MULTI_GROUP") or given["output_ptr"].dim() != 1:
        return
    firsts = [0, *_values(given["write_cu_lens_ptr"])[: writes - 1]]
    rows = _values(given["write_indices_ptr"])[:writes]
    _values(given["output_ptr"])[rows] = _values(given["write_contents_ptr"])[firsts]


def _advance(programs: int, given: dict[str, Any]) -> None:
    """This also counts the step's tokens as computed, which vLLM leaves to a later kernel."""
    requests = programs - 1
    slots, starts = _values(given["idx_mapping_ptr"])[:requests], _values(given["query_start_loc_ptr"])[: requests + 1]
    computed = _values(given["num_computed_tokens_ptr"])
    computed[slots] += starts[1:] - starts[:-1]
    _values(given["seq_lens_ptr"])[:requests] = computed[slots]


def _count_sampled(requests: int, given: dict[str, Any]) -> None:
    """A request whose prompt is done gets one token, so every draft token is rejected."""
    prompts = _values(given["prefill_len_ptr"])[_values(given["idx_mapping_ptr"])[:requests]]
    _values(given["num_sampled_ptr"])[:requests] = _values(given["seq_lens_ptr"])[:requests] >= prompts


_KERNELS = {
    "_apply_write_kernel": _write_counts,
    "_prepare_pos_seq_lens_kernel": _advance,
    "_get_num_sampled_and_rejected_kernel": _count_sampled,
}


class _Uncompiled:
    """What a launch returns. The kernel is compiled only if the caller looks at it, as few do."""

    def __init__(self, compile_kernel: Callable[[], Any]) -> None:
        self._compiled = functools.cache(compile_kernel)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiled(), name)

    def __getitem__(self, grid: Any) -> Any:
        return self._compiled()[grid]


def _replace_triton_launches() -> None:
    """Compiling kernels that never run would take minutes of a start, and no GPU memory."""
    from triton.runtime.jit import JITFunction

    real_run = JITFunction.run

    @functools.wraps(real_run)
    def run(kernel: Any, *arguments: Any, grid: Any, warmup: bool, **options: Any) -> Any:
        name = kernel.fn.__name__
        if name in _KERNELS and not warmup:
            with _needed_for(f"this form of {name}"):
                _KERNELS[name](grid[0], dict(zip(kernel.arg_names, arguments, strict=False), **options))
        stream = torch._C._cuda_getCurrentRawStream(torch.cuda.current_device())
        if not warmup and not _launch(stream, 0, 0):
            raise RuntimeError("Triton Error [CUDA]: out of memory")
        return _Uncompiled(lambda: real_run(kernel, *arguments, grid=grid, warmup=True, **options))

    JITFunction.run = run


class _AllReduceWorkspace:
    """The memory of FlashInfer's workspace for the fused all-reduce."""

    def __init__(self, backend: str, world_size: int, max_token_num: int, hidden_dim: int, dtype: Any, **_: Any):
        self.backend, self._pointer = backend, ctypes.c_void_p()
        elements = max_token_num * hidden_dim
        if backend == "trtllm":
            # Data, flags, and three copies for the Lamport protocol: see flashinfer/comm/trtllm_ar.py.
            buffers = [world_size * elements * 2, 1, 3 * world_size * elements * dtype.itemsize]
        else:
            # Three copies of two stages: see flashinfer/comm/trtllm_mnnvl_ar.py.
            buffers = [3 * 2 * elements * dtype.itemsize]
        size = sum(math.ceil(buffer / _MULTICAST_BYTES) * _MULTICAST_BYTES for buffer in buffers)
        if _process.cudaMalloc(ctypes.byref(self._pointer), ctypes.c_size_t(size)):
            _process.cudaGetLastError()
            raise RuntimeError("CUDA_ERROR_OUT_OF_MEMORY")

    def is_buffer_size_sufficient(self, *_: Any, **__: Any) -> bool:
        return True

    def destroy(self) -> None:
        _process.cudaFree(self._pointer)
        self._pointer = ctypes.c_void_p()


def _all_reduce(input: Any, output: Any = None, **options: Any) -> Any:
    """Like FlashInfer's, it makes its own output only where it is given none."""
    input.zero_()
    given = [tensor for tensor in (options.get("norm_out"), options.get("quant_out"), output) if tensor is not None]
    return given[0] if given else torch.empty_like(input)


def _replace_fused_all_reduce() -> None:
    """FlashInfer's own needs a CUDA toolkit and a runtime that is linked statically, which no library can replace."""
    try:
        import flashinfer.comm
    except ImportError:
        return
    if hasattr(flashinfer.comm, "allreduce_fusion"):
        flashinfer.comm.create_allreduce_fusion_workspace = _AllReduceWorkspace
        flashinfer.comm.allreduce_fusion = _all_reduce
