"""The C functions of Paddle that compute tensors from their arguments and from nothing else."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import paddle
from paddle.base import core

from oarlock.graph import DType
from oarlock.host.eager import grad_mode

GETITEM, SETITEM = "Tensor._getitem_dygraph", "Tensor._setitem_dygraph"


@dataclass(frozen=True)
class PaddleOp:
    """An eager Paddle op. One that `is_ordered` is random or has effects, and keeps its order."""

    name: str
    function: Callable[..., Any]
    is_ordered: bool = False

    @property
    def is_in_place(self) -> bool:
        """Whether it writes to the operands that it returns."""
        return self.name.endswith("_") and not self.name.endswith("__")

    def bind(self, args: Sequence[Any]) -> dict[str, Any]:
        """The positional arguments by the names of their parameters. None for those not given."""
        names = parameter_names(self.name)
        return dict.fromkeys(names) | dict(zip(names, args, strict=False))

    def __repr__(self) -> str:
        return self.name


_TENSOR_METHODS = re.compile(
    r"__r?(add|sub|mul|div|truediv|floordiv|pow|mod|matmul)__|__(gt|ge|lt|le|eq|ne)__"
    r"|_[gs]etitem_dygraph|clone|detach|contiguous|copy_|_tensor_use_gpudnn"
)

_NOT_KERNELS = re.compile(
    "|".join(
        [
            # Other kinds of tensor, other devices and other programs.
            r"sparse_.*|strings_.*|.*selected_rows|.*_xpu|npu_.*|ap_.*|run_program|get_core_ops.*",
            r"memcpy.*|copy_to|trans(fer)?_layout|data|feed|fetch.*|shadow_output|faster_tokenizer",
            # Collectives.
            r"c_.*|p_(send|recv).*|partial_(allgather|send|recv)|(send|recv)_v2|mp_allreduce_sum",
            r"all_(gather|reduce|to_all)|barrier|broadcast|reduce|reduce_scatter|comm_init_all",
            r"global_(gather|scatter)|dist_concat|distributed_.*|sync_.*|dgc.*",
            r"margin_cross_entropy",
            # Files, checks and switches.
            r"read_file|(load|save)(_combine)?|assert|accuracy_check|check_numerics|depend|nop",
            r"(en|dis)able_check_model_nan_inf|seed",
            # Built for AVX-512 alone, so they kill the process on other CPUs.
            r"fused_rms_norm_quant|fused_bias_residual_layernorm|self_dp_attention",
            # Memory as such.
            r"share_.*|set|coalesce_tensor|view_slice|index_elementwise_.*",
            # Lengths of sequences or graphs, which no made-up operand gets right.
            r"sequence_(conv|pool|expand|softmax)|fus(ed|ion)_seq.*|lod_reset|beam_search.*|lstm",
            r"gru|attention_lstm|fusion_(gru|lstm)|multi_gru|crf_decoding|chunk_eval|ctc_align",
            r"row_conv|im2sequence|match_matrix_tensor|pyramid_hash|tdm_.*|hash|rank_attention",
            r"graph_(khop_sampler|reindex)|decode_jpeg|auc|assign_pos|shuffle_batch|nce",
        ]
    )
)

_RANDOM = re.compile(
    r"(truncated_)?gaussian.*|uniform.*|rand(int|perm|om|om_routing)|bernoulli|binomial|poisson"
    r"|multinomial|dirichlet|exponential|standard_gamma|gumbel_softmax|top_p_sampling|dpsgd|rrelu"
    r"|.*dropout.*|rnn|cudnn_lstm|flash.*|memory_efficient_attention|fractional_max_pool.d"
    r"|fused_dot_product_attention|.*_sample_neighbors|class_center_sample"
)


def _contiguous(x: Any) -> Any:
    """`x.contiguous()` as a pure function. Paddle's method moves its receiver to new memory."""
    return x if x.is_contiguous() else x.clone()


def _overwritten(old: Any, new: Any) -> Any:
    """The elements of `new` in the place of `old` on the tape, as after a write under no_grad."""
    result = old.clone()
    with grad_mode(False):
        result.copy_(new, True)
    return result


def _module_kernels(module: Any, prefix: str) -> Iterator[PaddleOp]:
    for name, function in vars(module).items():
        stem = name.removesuffix("_")
        if type(function) is type(len) and name[0] != "_" and not _NOT_KERNELS.fullmatch(stem):
            yield PaddleOp(prefix + name, function, bool(_RANDOM.fullmatch(stem)))


@cache
def _tables() -> tuple[dict[str, PaddleOp], dict[int, PaddleOp]]:
    by_function = {}
    for kernel in _module_kernels(core.eager.ops, ""):
        by_function[id(kernel.function)] = kernel
        # What `_C_ops` holds looks at the mode first, and then calls the eager form.
        by_function[id(getattr(paddle._C_ops, kernel.name))] = kernel
    legacy_parameters = core.eager.ops.legacy.get_core_ops_args_info()
    for kernel in _module_kernels(core.eager.ops.legacy, "legacy."):
        parameters = legacy_parameters.get(kernel.name.removeprefix("legacy."), ())
        if not any(name.endswith("Out") for name in parameters):
            by_function[id(kernel.function)] = kernel
    for name, method in vars(paddle.Tensor).items():
        if _TENSOR_METHODS.fullmatch(name) and hasattr(method, "__objclass__"):
            function = _contiguous if name == "contiguous" else method
            by_function[id(method)] = PaddleOp(f"Tensor.{name}", function)
    by_name = {kernel.name: kernel for kernel in by_function.values()}
    by_name["overwritten"] = PaddleOp("overwritten", _overwritten)
    return by_name, by_function


def kernel_of(function: object) -> PaddleOp | None:
    """The kernel that a C function, or an unbound C method of Tensor, is."""
    return _tables()[1].get(id(function))


def is_op(function: Any) -> bool:
    """Whether a C function is one of Paddle's ops, be it a kernel or not."""
    modules = core.eager.ops, core.eager.ops.legacy, paddle._C_ops
    return any(vars(module).get(function.__name__) is function for module in modules)


def kernel_named(name: str) -> PaddleOp:
    """A kernel by its name: `"cast"`, `"Tensor.__gt__"`, `"legacy.roi_align"`."""
    return _tables()[0][name]


@cache
def _parameters() -> dict[str, list[str]]:
    window = ["input", "filter", "strides", "paddings", "padding_algorithm"]
    return core.eager.ops.get_core_ops_args_info() | {
        "conv2d": [*window, "dilations", "groups", "data_format"],
        "conv3d": [*window, "groups", "dilations", "data_format"],  # Paddle lists the sparse op's.
        GETITEM: ["x", "subscript"],
        SETITEM: ["x", "subscript", "value"],
        "Tensor.copy_": ["x", "source", "blocking"],
        "multiclass_nms": ["bboxes", "scores"],
    }


def parameter_names(name: str) -> Sequence[str]:
    """The names of an op's parameters. A legacy op takes its tensors as today's op does."""
    name = name.removeprefix("legacy.")
    return _parameters().get(name) or _parameters().get(name.removesuffix("_"), ())


@cache
def _parameter_kinds() -> dict[str, list[str]]:
    return core.eager.ops.get_core_ops_args_type_info()


@cache
def attribute_positions(name: str) -> frozenset[int]:
    """Where a kernel takes numbers. A tensor in such a place is read for its values."""
    return frozenset(i for i, kind in enumerate(_parameter_kinds().get(name, ())) if not kind)


@cache
def _kernel_keys() -> dict[str, list[str]]:
    return dict(core._get_registered_phi_kernels("all"))


def lacks_cpu_kernel(op: str, dtype: DType) -> bool:
    """Whether an op of a Paddle program has kernels, but none for this dtype on the CPU."""
    keys = _kernel_keys().get(op, [])
    return bool(keys) and f"(CPU, Undefined(AnyLayout), {dtype.value})" not in keys
