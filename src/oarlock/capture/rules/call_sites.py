"""Rules that are right only within one function of a library, given what it does with the result.

Under a version of the library that has no such function, the general rule applies.
"""

import contextlib
import warnings
from typing import Any

import numpy as np
import paddle

from oarlock.capture.rules import conversions, sequences  # noqa: F401 - General rules come first.
from oarlock.capture.rules.containers import stored
from oarlock.capture.rules.elements import to_list
from oarlock.capture.rules.table import FOLLOW, method, rule_within
from oarlock.capture.rules.to_tensor import needs_graph, to_tensor
from oarlock.capture.state import lists, numbers
from oarlock.capture.state.context import Context, TailCall, tail
from oarlock.capture.state.values import SymbolicScalar, SymbolicTensor
from oarlock.host import eager, optimizers
from oarlock.host import tensors as host
from oarlock.host.names import CALLERS

_MEMO_KEEPERS = ["copy.deepcopy", "copy._keep_alive", "copy._reconstruct"]
_MEMO_KEEPERS += ["copy._deepcopy_list", "copy._deepcopy_tuple", "copy._deepcopy_dict"]


@rule_within([CALLERS["reshape"]], method(host.Size, "__eq__"))
def _same_shape(ctx: Context, a: Any, b: Any, /) -> Any:
    """Compares dynamic shapes with no guard. If equal, a view does as well as the tensor itself."""
    if not issubclass(type(b), list | tuple):
        return FOLLOW
    pair = stored(ctx, a), stored(ctx, b)
    if not any(numbers.is_late(ctx, size) for shape in pair for size in shape):
        return FOLLOW
    left, right = ([x.size if type(x) is SymbolicScalar else x for x in shape] for shape in pair)
    return left == right


@rule_within([CALLERS["interpolate"], CALLERS["slice"]], method(host.Tensor, "numpy"))
def _sizes_as_list(ctx: Context, tensor: Any, /, *_: Any) -> Any:
    """`numpy()` as a list, for callers that only list the elements of a tensor of sizes."""
    is_vector = type(tensor) is SymbolicTensor and tensor.operand.value.rank == 1
    return to_list(ctx, tensor) if is_vector else FOLLOW


@rule_within([CALLERS["subscript"]], np.array)
def _index_array(ctx: Context, items: Any, /, *_: Any, **__: Any) -> Any:
    """A list subscript as a tensor, not an array, if its items vary."""
    if lists.is_growing(ctx, items) or needs_graph(ctx, items):
        return to_tensor(ctx, items, None, eager.place_of("cpu"))
    return FOLLOW


@rule_within([CALLERS["dynamic_decode"]], np.array)
def _flag_array(ctx: Context, flag: Any, /) -> Any:
    """Skips `np.array` on the beam search's flag, of which only the item is taken."""
    return flag


@rule_within([CALLERS["LayerHelper"]], paddle.utils.unique_name.generate)
def _unread_name(ctx: Context, key: Any) -> Any:
    """Skips naming the static-mode helper that many ops make in any mode. The name is unread."""
    return key


@rule_within([CALLERS["to"]], warnings.catch_warnings, warnings.filterwarnings)
def _no_filter(ctx: Context, /, *_: Any, **__: Any) -> TailCall:
    """Skips the filter of `Tensor.to`, since the ops that it is traced to give no warnings."""
    return tail(contextlib.nullcontext)


@rule_within([CALLERS["Distribution"]], paddle.tensor.create_tensor)
def _tensor_to_fill(ctx: Context, /, *_: Any, **kwargs: Any) -> TailCall:
    """An empty tensor, which a distribution assigns to when it makes a parameter of a number."""
    return tail(paddle.empty, [0], **kwargs)


@rule_within([CALLERS["Optimizer"]], optimizers.program_guard)
def _same_programs(ctx: Context, /, *_: Any) -> TailCall:
    """Skips an optimizer's switch to the static programs that are the default already."""
    optimizers.load_lazy_parts()
    return tail(contextlib.nullcontext)


@rule_within(_MEMO_KEEPERS, id)
def _memo_key(ctx: Context, value: Any, /) -> Any:
    """`id` for the memo of `deepcopy`, which only tells objects apart and is private."""
    is_linked = type(value) is SymbolicTensor and value.storage.links
    if is_linked or ctx.speculation_log.has("ids-escape"):
        return FOLLOW
    ctx.heap.identify(value)
    ctx.heap.traced_ids.add(id(ctx.heap.keep(value)))
    return id(value)
