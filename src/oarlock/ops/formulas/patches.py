"""Ops that cut an image into overlapping pieces, and that put such pieces back."""

from typing import Any

from oarlock.graph import Value, sizes
from oarlock.ops import primitives as p
from oarlock.ops.formulas.sliding import Sliding, as_ints, crop_image
from oarlock.ops.registry import SAFE_IF_FITTING, Options, formula, only_if


def _sliding(options: Options) -> Sliding:
    widths, taps = as_ints(options.paddings, 0), as_ints(options.kernel_sizes, 1)
    only_if(len(widths) == 4)
    strides, dilations = as_ints(options.strides, 1), as_ints(options.dilations, 1)
    return Sliding(taps, strides, dilations, widths[:2], widths[2:])


@formula("unfold", safety=SAFE_IF_FITTING)
def unfold(x: Value, options: Options) -> Value:
    """Each channel counts as an image of its own, which keeps the user's layout throughout."""
    only_if(x.dtype.is_float and 0 not in x.shape)
    batch, channels, *spatial = x.shape
    windows = _sliding(options).windows(p.reshape(x, (batch * channels, *spatial, 1)))
    _, rows, columns, *taps = windows.shape
    shape = (batch, channels * sizes.product(taps), rows * columns)
    return p.reshape(p.transpose(windows, [0, 3, 4, 1, 2, 5]), shape)


@formula("fold", safety=SAFE_IF_FITTING)
def fold(x: Value, output_sizes: Any, options: Options) -> Value:
    only_if(0 not in x.shape)
    sliding, spatial = _sliding(options), as_ints(output_sizes, 1)
    only_if(sliding.before == sliding.after)  # Otherwise eager reads the widths in two orders.
    batch, channels = x.shape[0], x.shape[1] // sizes.product(sliding.taps)
    pieces = p.reshape(x, (batch * channels, *sliding.taps, *sliding.counts(spatial), 1))
    shape = (batch * channels, *sliding.padded(spatial), 1)
    total = p.overlap_add(
        p.transpose(pieces, [0, 3, 4, 1, 2, 5]), shape, sliding.strides, sliding.dilations
    )
    return p.reshape(crop_image(total, sliding.before, spatial), (batch, channels, *spatial))
