"""What can be done to a tensor. Each maker takes the writer and a variable, and gives text.

A maker need not be careful: what eager refuses is thrown away. It avoids the faults of eager that
the docs list. Its mark says how the result may differ from eager's by rounding.
"""

from fuzz.data import FINE, STRAY

MAKERS = []
EXACT, SUMS, ROUNDS = "", "sums", "rounds"
ROUGH = "rough"  # Eager has float32 constants in its float64 kernel.
COARSE = "coarse"  # Coordinates in float32 lose more, the longer the axis is.
TERMS = "terms"  # A sum of products, whose error is relative to its own terms.
_MOST_ROWS = 2000  # A list of many more takes more guard pages than a process may map.


def maker(weight, mark, needs_float=False, rank=0):
    def add(function):
        MAKERS.append((function, weight, mark, needs_float, rank))
        return function

    return add


@maker(10, SUMS)
def arithmetic(w, x):
    y = w.pick(w.like(x), w.like(x), w.number())
    forms = ["{} + {}", "{} - {}", "{} * {}", "{1} - {0}", "{0} * {1} + {0}"]
    return w.pick(*forms).format(x, y)


@maker(6, EXACT)
def choice(w, x):
    y, test = w.like(x), w.pick("<", "<=", "==", "!=")
    return w.pick(
        f"paddle.maximum({x}, {y})",
        f"paddle.minimum({x}, {y})",
        f"{x} {test} {y}",
        f"paddle.where({x} {test} {y}, {x}, {y})",
        f"paddle.where({w.like(x, 'bool')}, {y}, {x})",
        f"{x}.masked_fill({w.like(x, 'bool')}, 2)",
        f"{x}.clip(-1, 1)",
        f"{x}.{w.pick('abs', 'sign', 'floor', 'ceil', 'round', 'neg', 'detach', 'tril', 'triu')}()",
        f"F.relu({x})",
        f"{x} {w.pick('%', '//')} {w.pick(2, -4)}",
    )


@maker(3, SUMS)
def cast(w, x):
    dtype = w.pick(w.real, w.real, "float32", "float64", "int32", "int64", "bool")
    return f"{x}.astype('{dtype}')"


@maker(6, ROUNDS, needs_float=True)
def function(w, x):
    name = w.pick("sigmoid", "gelu", "silu", "softplus", "elu", "hardswish", "mish", "leaky_relu")
    root = "log" if w.is_wild else "sqrt"  # Eager's root of an infinity may be NaN.
    return w.pick(
        f"F.{name}({x})",
        f"{x}.{w.pick('tanh', 'sin', 'cos', 'erf', 'exp', 'expm1')}()",
        f"({x} * {x} + 1).{w.pick('log', root, 'rsqrt', 'reciprocal')}()",
        f"{x} / ({w.like(x)}.abs() + 1)",
    )


@maker(6, SUMS, rank=1)
def reduction(w, x):
    axes = w.random.sample(range(x.rank), w.between(1, x.rank))
    name = w.pick("sum", "sum", "sum", "max", "min", "amax", "argmax", "argmin", "any", "all")
    searched = {"amax": x.dims, "argmax": [x.dims[axes[0]]], "argmin": [x.dims[axes[0]]]}
    if not all(map(min, searched.get(name, ()))):  # Eager's result is not initialised.
        name = "max"
    is_garbled = x.rank > 4 and w.mode != "infer" and name in ("max", "min", "amax")  # By eager.
    axis = axes[0] if name.startswith("arg") or is_garbled else axes
    return f"{x}.{name}(axis={axis}, keepdim={w.flag()})"


@maker(4, ROUNDS, needs_float=True, rank=1)
def normalising(w, x):
    axis = w.axis(x)
    return w.pick(
        f"F.{w.pick('softmax', 'log_softmax')}({x}, {axis})",
        f"{x}.{w.pick('mean', 'logsumexp')}({axis}, keepdim={w.flag()})",
        f"{x} - {x}.mean({axis}, keepdim=True)",
        f"F.layer_norm({x}, {x}.shape[-1:], {w.new(x.dims[-1:], x.dtype)}, epsilon=0.1)",
    )


@maker(10, EXACT, rank=1)
def view(w, x):
    order, axis = w.random.sample(range(x.rank), x.rank), w.axis(x)
    return w.pick(
        f"{x}.transpose({order})",
        f"{x}.transpose({order})",
        f"{x}[{w.subscript(x)}]",
        f"{x}[{w.subscript(x)}]",
        f"{x}.flatten({axis}, {w.between(axis, x.rank - 1)})",
        f"{x}.reshape([{', '.join(f'{x}.shape[{position}]' for position in order)}])",
        f"{x}.reshape([{w.pick(2, 3, 4)}, -1])",
        f"{x}.unsqueeze({axis})",
        f"{x}.diagonal({w.between(-1, 1)}, {order[0]}, {order[-1]})",
    )


@maker(6, EXACT, rank=1)
def movement(w, x):
    axis = w.axis(x)
    other = w.operand(
        [w.dim() if position == axis else n for position, n in enumerate(x.dims)], x.dtype
    )
    return w.pick(
        f"paddle.concat([{x}, {other}], {axis})",
        f"paddle.concat([{other}, {x} * 2, {x}], {axis})",
        f"paddle.stack([{x}, {w.operand(x.dims, x.dtype)}], {w.between(0, x.rank)})",
        f"{x}.flip({axis})",
        f"{x}.roll({w.between(-4, 4)}, {axis})",
        f"{x}.tile({[w.between(1, 2) for _ in x.dims]})",
        f"{x}.expand([{w.between(1, 3)}, *{x}.shape])",
        # Of an empty axis, eager would give a tensor with a size of -1.
        f"{x}.split([1, -1], {axis})[1]" if min(x.dims[axis]) else f"{x}.flip({axis})",
        f"{x}.chunk(2, {axis})[{w.between(0, 1)}]",
        f"{x}.repeat_interleave(2, {axis})",
    )


@maker(3, EXACT, rank=1)
def padding(w, x):
    if not 3 <= x.rank <= 5 or w.chance(0.3):
        return f"F.pad({x}, {[w.between(0, 2) for _ in range(2 * x.rank)]}, value={w.pick(0, 1.0)})"
    widths = [w.between(0, 3) for _ in range(2 * x.rank - 4)]
    mode = w.pick("constant", "reflect", "replicate", "circular")
    mode = mode if all(map(min, x.dims)) else "constant"  # Eager repeats pixels that are not there.
    return f"F.pad({x}, {widths}, '{mode}', data_format='{w.layout(x.rank)}')"


@maker(5, EXACT, rank=1)
def gathering(w, x):
    axis = w.axis(x)
    along = [w.dim() if position == axis else n for position, n in enumerate(x.dims)]
    picks, first = w.indices([w.dim()], x.dims[axis]), w.dim()
    pair = ", ".join(str(w.indices([first], n)) for n in x.dims[:2])
    selected = f"paddle.index_select({x}, {picks}, {axis})"
    is_misshapen = axis and not all(map(min, x.dims + picks.dims))  # By eager, if one is empty.
    return w.pick(
        f"paddle.gather({x}, {picks}, {axis})",
        selected,
        f"paddle.take_along_axis({x}, {w.indices(along, x.dims[axis])}, {axis})",
        selected if is_misshapen else f"{x}.clone()[{':, ' * axis}{picks}]",
        f"{x}.clone()[{pair}]",
        f"paddle.gather_nd({x}, paddle.stack([{pair}], -1))",
        f"F.embedding({w.indices([w.dim(), w.dim()], x.dims[0])}, {x})",
        f"paddle.masked_select({x}, {w.new(x.dims, 'bool')})",
        f"{x}.clone()[{w.new(x.dims[:1], 'bool')}]",
    )


@maker(4, SUMS, rank=1)
def scattering(w, x):
    axis, count = w.axis(x), w.dim()
    along = [count if position == axis else n for position, n in enumerate(x.dims)]
    parts, rows = w.operand(along, x.dtype), w.operand([count, *x.dims[1:]], x.dtype)
    firsts, places = w.indices([count], x.dims[0]), w.indices(along, x.dims[axis])
    return w.pick(
        f"paddle.index_add({x}, {w.indices([count], x.dims[axis])}, {axis}, {parts})",
        f"paddle.put_along_axis({x}, {places}, {parts}, {axis}, 'add', broadcast=False)",
        f"paddle.scatter({x}, {firsts}, {rows}, overwrite=False)",
        f"paddle.index_put({x}.clone(), ({firsts},), {rows}.clone(), accumulate=True)",
        # With no indices, eager's result has the shape of the updates.
        *[f"paddle.scatter_nd_add({x}, {firsts}[:, None], {rows})"] * (min(count) > 0),
    )


@maker(4, EXACT, rank=1)
def ordering(w, x):
    axis = w.axis(x)
    k = w.between(1, min(x.dims[axis]))
    forms = [f"{x}.sort({axis}, {w.flag()})", f"{x}.topk({k}, {axis}, {w.flag()})[0]"]
    # Eager dies of a gradient that reaches indices, or makes zeros of it.
    forms += [f"{x}.detach().argsort({axis}, {w.flag()}, stable=True)"]
    forms += [f"{x}.kthvalue({k}, {axis})[0]"]
    if w.engine != "onnx":  # Paddle leaves the order among equals open.
        forms += [f"{x}.detach().argsort({axis}, {w.flag()})"]
        forms += [f"{x}.detach().topk({k}, {axis}, {w.flag()})[1]"]
    return w.pick(*forms)


@maker(3, SUMS, rank=1)
def scan(w, x):
    return w.pick(
        f"{x}.cumsum({w.axis(x)})",
        f"{x}.cumsum()",
        f"paddle.cumprod({x}.sign(), {w.axis(x)})",
    )


@maker(9, SUMS, needs_float=True, rank=1)
def product(w, x):
    *batch, depth = x.dims
    batch = [w.pick(n, n, w.fixed(1)) for n in batch[:-1]] if w.flag() else []
    n = w.dim(large=True)
    right, turned = (w.operand([*batch, *sides], x.dtype) for sides in ([depth, n], [n, depth]))
    left = w.operand([*batch, n, x.dims[-2:][0]], x.dtype)
    return w.pick(
        f"{x} @ {right}",
        f"{left} @ {x}",
        f"paddle.matmul({x}, {turned}, transpose_y=True)",
        f"paddle.matmul({x}, {w.operand(x.dims, x.dtype)}, transpose_x=True)",
        f"F.linear({x}, {w.new([depth, n], x.dtype)}, {w.new([n], x.dtype)})",
    )


@maker(2, SUMS, needs_float=True, rank=1)
def einsum(w, x):
    dims = dict(zip("abcdefg", x.dims, strict=False)) | {"y": w.dim(), "z": w.dim()}
    first = "abcdefg"[: x.rank]
    second = "".join(w.random.sample(list(dims), w.between(1, 3)))
    second += second[0] * w.chance(0.1)
    letters = sorted(set(first + second))
    kept = "".join(w.random.sample(letters, w.between(0, min(4, len(letters)))))
    other = w.operand([dims[letter] for letter in second], x.dtype)
    return f"paddle.einsum('{first},{second}->{kept}', {x}, {other})"


@maker(6, ROUNDS, needs_float=True, rank=2)
def attention(w, x):
    *batch, rows, depth = x.dims
    columns = w.pick(rows, w.dim(large=True))
    batch = [w.pick(n, n, n, w.fixed(1)) for n in batch]
    keys, values = (w.operand([*batch, columns, n], x.dtype) for n in (depth, w.dim()))
    scores = f"paddle.matmul({x}, {keys}, transpose_y=True) * 0.25"
    shape = [w.pick(n, w.fixed(1)) for n in [*x.dims[:-1], columns]][-w.between(1, x.rank) :]
    # Eager gives equal weights to a row that is -inf throughout, and ONNX's softmax NaN.
    lowest = -8.0 if w.engine == "onnx" else "-np.inf"
    scores = w.pick(
        scores,
        f"{scores} + {w.new(shape, x.dtype)}.detach()",
        f"{scores} + {w.new(shape, x.dtype)}",
        f"({scores}).masked_fill({w.new(shape, 'bool')}, {w.pick(-8, -1e9, lowest)})",
        f"{scores} + paddle.where({w.new(shape, 'bool')}, 0.0, {lowest}).astype({x}.dtype)",
        f"({scores}).tril()",
    )
    weights = w.pick(*[f"F.softmax({scores})"] * 3, f"F.sigmoid({scores})")
    weights = f"F.dropout({weights}, 0.25)" if w.may_draw and w.chance(0.3) else weights
    return w.pick(
        *[f"{weights} @ {values}"] * 4,
        f"paddle.matmul({weights}, {x}, transpose_x=True)",
        f"({scores}).logsumexp(-1)",
    )


@maker(10, ROUNDS, needs_float=True, rank=3)
def convolution(w, x):
    layout, count = w.layout(x.rank), x.rank - 2
    channels = x.dims[layout.index("C")][0]
    groups = w.pick(1, *(n for n in range(1, channels + 1) if channels % n == 0))
    each = w.pick(1, 1, 2, 3, 4, 8, 9) if groups > 1 else w.dim()[0]
    stride, padding, dilation = (
        [w.between(low, 2) for _ in range(count)] if w.chance(0.4) else [low] * count
        for low in (1, 0, 1)
    )
    sides = [min(n) for letter, n in zip(layout, x.dims, strict=False) if letter not in "NC"]
    taps = w.pick([3] * count, [w.between(1, 4) for _ in range(count)])
    taps = [  # Eager dies of a window that is larger than the image.
        min(wanted, (side + 2 * border - 1) // step + 1)
        for wanted, side, border, step in zip(taps, sides, padding, dilation, strict=True)
    ]
    options = f"{stride=}, {padding=}, {dilation=}, {groups=}, data_format='{layout}'"
    is_transposed = w.chance(0.2)
    shape = [channels, each] if is_transposed else [groups * each, channels // groups]
    filters = w.new(map(w.fixed, shape + taps), x.dtype)
    bias = w.pick(None, w.new([w.fixed(groups * each)], x.dtype))
    return f"F.conv{count}d{'_transpose' * is_transposed}({x}, {filters}, {bias}, {options})"


@maker(1, TERMS, needs_float=True, rank=4)
def dense_3x3(w, x):
    """A convolution that may take Winograd's form."""
    outputs = w.fixed(w.pick(8, 9, 16, x.dims[1][0]))
    shape = [outputs, w.fixed(x.dims[1][0]), w.fixed(3), w.fixed(3)]
    filters = w.new(shape, x.dtype, pattern=FINE)
    filters = w.pick(*[filters] * 6, f"{filters} * {w.new(shape[2:], 'bool')}.astype({x}.dtype)")
    bias, padding = w.pick(None, None, w.new([outputs], x.dtype)), w.pick(1, 1, 1, 0, 2)
    if min(map(min, x.dims[2:]), default=0) + 2 * padding < 3:  # Eager dies of that.
        return f"{x}.neg()"
    return w.pick(
        *[f"F.conv2d({x}, {filters}, {bias}, {padding=})"] * 4,
        f"F.conv2d({x} * {x}, ({filters}).abs(), {padding=})",
        f"F.conv2d({x}.moveaxis(1, 3), {filters}, {padding=}, data_format='NHWC').moveaxis(3, 1)",
    )


@maker(4, TERMS, needs_float=True)
def weighting(w, x):
    y = w.like(x)
    return w.pick(f"{x} * {y}", f"{x} + {y}", f"{x} * {w.mask(x)}.astype({x}.dtype)")


@maker(4, EXACT)
def masking(w, x):
    mask = w.mask(x)
    return w.pick(
        f"{x}.masked_fill(~{mask}, 0)",
        f"paddle.where({mask}, {x}, paddle.zeros_like({x}))",
        f"{x} * {mask}.astype({x}.dtype)",
        f"{x} * ({x} > 1).astype({x}.dtype)",
        f"F.relu({x})",
    )


@maker(5, ROUGH, needs_float=True)
def drawing(w, x):
    if not w.may_draw:
        return f"F.dropout({x}, 0.25, training=False, mode='downscale_in_infer')"
    rate, mode = w.pick(0.1, 0.25, 0.5, 0.9, 0.0, 1.0), w.pick("", ", mode='downscale_in_infer'")
    return w.pick(
        *[f"F.dropout({x}, {rate}{mode})"] * 5,
        f"F.dropout({x}, {rate}, training=False{mode})",
        f"F.dropout({x}, {rate}, axis={w.between(0, 1)}{mode})",
        f"F.{w.pick('dropout2d', 'alpha_dropout')}({x}, {rate})",
        f"F.dropout({x}, 0.5) + paddle.rand({x}.shape).astype({x}.dtype) * F.dropout({x}, {rate})",
        f"(F.dropout({x}, {rate}), {x} * 2)[1]",  # Only the generator shows this draw.
    )


def fallible(w, x):
    """An op that eager checks, and that is likely to raise at some calls and not at others."""
    axis, count = w.axis(x), w.dim()
    if not all(map(min, x.dims)):  # Eager checks no elements for an empty result.
        return w.pick(f"{x}[{w.pick(0, 2)}]", f"{x} + {w.new([count], x.dtype)}")
    picks = w.indices([count], x.dims[axis], STRAY)
    divisor = w.new(x.dims[-1:], "int64", pattern="blank")
    diagonal = f"paddle.diag({w.new([w.fixed(2)], w.real, 0, 0, 'blank')}.abs())"
    return w.pick(
        f"paddle.gather({x}, {picks}, {axis})",
        f"paddle.index_select({x}, {picks}, {axis})",
        f"F.embedding({w.indices([count], x.dims[0], STRAY)}, {x})",
        f"F.one_hot({picks}, {max(x.dims[axis])})",
        f"{x}.astype('int64') {w.pick('//', '%')} ({divisor} + {divisor}.abs().max() * 2)",
        f"paddle.linalg.{w.pick('cholesky', 'inv')}({diagonal})",
        f"{x}.reshape([{w.pick(2, 3)}, -1])",
        f"{x}[{w.pick(2, 4)}]",
        f"{x} + {w.new([count], x.dtype)}",
    )


@maker(3, EXACT, needs_float=True, rank=3)
def largest_in_windows(w, x):
    if w.is_wild:  # Eager forgets what comes before a NaN.
        return f"{x}.neg()"
    return f"F.max_pool{x.rank - 2}d({x}, {w.window(x)})"


@maker(7, COARSE, needs_float=True, rank=3)
def resampling(w, x):
    if not all(map(min, x.dims)):  # Eager reads outside an empty image.
        return f"{x}.neg()"
    count = x.rank - 2
    size = [w.between(1, 9) for _ in range(count)]
    smooth = ["linear", w.pick("bilinear", "bicubic"), "trilinear"][min(count, 3) - 1]
    mode = w.pick("'nearest'", f"'{smooth}'", f"'{smooth}', align_corners=True")
    mode += w.pick("", ", align_mode=1") + f", data_format='{w.layout(x.rank).replace('L', 'W')}'"
    return w.pick(
        f"F.interpolate({x}, {size}, mode={mode})",
        f"F.interpolate({x}, scale_factor={w.pick(2, 0.5, 1.5)}, mode={mode})",
    )


@maker(3, ROUGH, needs_float=True, rank=3)
def averaging(w, x):
    return w.pick(
        f"F.avg_pool{x.rank - 2}d({x}, {w.window(x)}, exclusive={w.flag()})",
        f"F.adaptive_avg_pool{x.rank - 2}d({x}, {[w.between(1, 4) for _ in x.dims[2:]]})",
    )


@maker(4, ROUGH, needs_float=True, rank=2)
def statistics(w, x):
    mean, variance, bias = (w.new(x.dims[1:2], x.dtype) for _ in range(3))
    scale, labels = f"{w.new(x.dims[1:2], x.dtype)}.abs() + 1", w.indices(x.dims[:-1], x.dims[-1])
    moments = f"{mean}.detach(), {variance}.detach().abs()"
    return w.pick(
        f"F.batch_norm({x}, {moments}, {scale}, {bias}, epsilon=0.5)",
        f"F.group_norm({x}, {w.pick(1, 2)}, 0.5, {scale}, {bias})",
        f"F.instance_norm({x}, weight={scale}, bias={bias}, eps=0.5)",
        f"F.cross_entropy({x}, {labels}, reduction='{w.pick('mean', 'none')}')",
        f"{x}.var({w.axis(x)}, unbiased=False)",
    )


@maker(2, SUMS, rank=1)
def by_size(w, x):
    size, row = f"{x}.shape[{w.axis(x)}]", w.pick(0, 0, 2, 11)
    return w.pick(
        f"{x} + {size} % 3",
        f"{x} * paddle.arange({x}.shape[-1]).astype({x}.dtype)",
        f"{x}[: {x}.shape[0] // 2 + 1]",
        f"paddle.{w.pick('ones', 'zeros')}({x}.shape, {x}.dtype)",
        f"paddle.full_like({x}, {size})",
        f"{x}[{row}] * 2 if {x}.shape[0] > {row} else {x}.sum(0).astype({x}.dtype)",
        f"{x} * 2 if {size} {w.pick('> 0', '== 0', '>= 1', '!= 1', '< 2')} else {x} + 1",
    )


@maker(3, EXACT)
def logic(w, x):
    y, mask = w.like(x), w.like(x, "bool")
    divisor = f"({y}.astype('int32') * 2 + 1).astype({x}.dtype)"
    return w.pick(
        f"paddle.logical_{w.pick('and', 'or', 'xor')}({x} > 0, {mask})",
        f"{x} {w.pick('&', '|', '^')} {y}",
        f"~{x}",
        f"{x} {w.pick('<<', '>>')} {w.between(0, 3)}",
        f"{x} {w.pick('%', '//')} {divisor}",
        f"{x}.{w.pick('isnan', 'isinf', 'isfinite', 'trunc')}()",
        f"paddle.{w.pick('fmax', 'fmin')}({x}, {y})",
        f"{x}.astype('int32').astype('{w.pick('uint8', 'int8', 'int16')}')",
    )


@maker(4, ROUGH, needs_float=True)
def rare_function(w, x):
    y = w.like(x)
    name = w.pick(
        *("relu6", "selu", "celu", "softsign", "hardsigmoid", "hardtanh", "hardshrink"),
        *("softshrink", "tanhshrink", "log_sigmoid", "thresholded_relu", "swish"),
    )
    return w.pick(
        f"F.{name}({x})",
        f"F.{name}({x})",
        f"F.gelu({x}, approximate=True)",
        f"{x}.{w.pick('sinh', 'cosh', 'atan', 'square')}()",
        f"{x}.abs().log1p()",
        f"{x} ** {w.pick(2, 2, 4, 0, 1)}",
        f"({x}.abs() + 1) ** {w.pick(y, 0.5, -1.5)}",
        f"paddle.lerp({x}, {y}, {w.pick(0.25, w.like(x))})",
        f"paddle.logaddexp({x}, {y})",
    )


@maker(3, ROUGH, needs_float=True, rank=1)
def distance(w, x):
    y, axis = w.operand(x.dims, x.dtype), w.axis(x)
    reduction = f"reduction='{w.pick('mean', 'sum', 'none')}'"
    return w.pick(
        f"F.{w.pick('mse_loss', 'l1_loss', 'smooth_l1_loss')}({x}, {y}.detach(), {reduction})",
        f"F.binary_cross_entropy_with_logits({x}, F.sigmoid({y}.detach()), {reduction})",
        f"F.kl_div({x}, F.softmax({y}.detach()), {reduction})",
        f"F.cross_entropy({x}, F.softmax({y}.detach()), soft_label=True, {reduction})",
        f"F.normalize({x}.abs() + 1, axis={axis})",
        f"F.cosine_similarity({x}.abs() + 1, {y}.abs() + 1, {axis})",
        f"({x}.abs() + 1).norm({w.pick(1, 2)}, {axis}, keepdim={w.flag()})",
        f"({x}.tanh() / 4 + 1).prod({axis})",
    )


@maker(4, EXACT, rank=1)
def rearranging(w, x):
    axis = w.axis(x)
    is_bounded = not w.is_exported or len(set(x.dims[-1])) == 1  # Saving makes up large sizes.
    is_short = max(x.dims[axis]) <= _MOST_ROWS
    return w.pick(
        f"{x}.unbind({axis})[{w.pick(0, -1)}]" if is_short else f"{x}.clone()",
        f"{x}.squeeze({axis})",
        f"{x}.moveaxis({axis}, {w.axis(x)})",
        f"paddle.slice({x}, [{axis}], [{w.between(-3, 2)}], [{w.pick(-1, 3, 100)}])",
        f"paddle.broadcast_to({x}[:1], [{w.between(1, 3)}, *{x}.shape[1:]])",
        f"paddle.diag_embed({x})" if is_bounded else f"{x}.neg()",
        f"F.pixel_{w.pick('shuffle', 'unshuffle')}({x}, 2)",
        f"F.unfold({x}, {w.between(1, min(2, *map(min, x.dims)) or 1)}, {w.between(1, 2)})",
        f"F.one_hot({w.indices(x.dims[:-1], x.dims[-1])}, {x}.shape[-1]).astype({x}.dtype) * {x}",
        f"paddle.nonzero({x} > 0)",
    )


@maker(3, SUMS)
def through_python(w, x):
    count, other = w.new((), "int64", 4), w.pick(*w.variables)
    forms = [f"{x} * int({count})", f"{x}[: int({count}) + 1]", f"{x}[..., {count} :]"]
    forms += [f"{x} + {other}.flatten()[-1].item()", f"{x} * max({count}.item() - 1, 1)"]
    if not w.is_exported:
        forms += [f"{x} + (int({count}) + 3) * 2**61 % 7"]  # It may not fit an int64.
        forms += [f"{x} * int(~np.isnan({other}.flatten()[-1].item()))"]
        forms += [f"{x} + self.count", f"{x} - paddle.to_tensor({w.like(x)}.numpy().copy() * 2)"]
    return w.pick(*forms)


@maker(3, ROUGH, needs_float=True)
def derivative(w, x):
    if w.mode != "backward":
        return f"{x} * {x}"
    source = w.pick(*w.variables)
    return f"paddle.grad(total([{x}]), {source}, retain_graph=True, create_graph={w.flag()})[0]"
