"""Matrix products and contractions."""

from typing import Any

from oarlock.graph import Size, Value, sizes
from oarlock.ops import primitives as p
from oarlock.ops.formulas.arguments import as_constant, as_setting, same
from oarlock.ops.formulas.idioms import drop_axes, insert_axis, swap_last_axes, zero_if_none
from oarlock.ops.formulas.matrices import diagonal
from oarlock.ops.registry import SAFE, SAFE_IF_FITTING, TOTAL, formula, only_if


@formula("matmul", safety=SAFE | TOTAL)
def matmul(x: Value, y: Value, transpose_x: Any = False, transpose_y: Any = False) -> Value:
    only_if(isinstance(y, Value) and min(x.rank, y.rank) > 0)
    a = insert_axis(x, 0) if x.rank == 1 else swap_last_axes(x) if as_constant(transpose_x) else x
    b = insert_axis(y, 1) if y.rank == 1 else swap_last_axes(y) if as_constant(transpose_y) else y
    product = p.matmul(a, b)
    vector_axes = [product.rank - 2] * (x.rank == 1) + [product.rank - 1] * (y.rank == 1)
    return drop_axes(product, vector_axes)


formula("bmm", safety=SAFE_IF_FITTING, factors=2)(lambda x, y: matmul(x, y))
formula("mv", safety=SAFE_IF_FITTING)(lambda x, y: matmul(x, y))
formula("Tensor.__matmul__", safety=SAFE | TOTAL)(lambda x, y: matmul(x, y))


@formula("linear", safety=SAFE | TOTAL)
@formula("linear_v2")
def linear(x: Value, weight: Value, bias: Value | None, transpose_weight: Any = False) -> Value:
    product = matmul(x, weight, False, transpose_weight)
    return product if bias is None else product + bias


@formula("addmm", "baddbmm", safety=SAFE_IF_FITTING)
def addmm(addend: Value, x: Value, y: Value, beta: Any, alpha: Any) -> Value:
    # BLAS ignores a term whose factor is zero, NaN and all.
    only_if(alpha != 0 and as_constant(beta) != 0)
    product = matmul(x, y) * as_setting(alpha, x.dtype)
    return product + addend * as_setting(beta, x.dtype)


@formula("dot", safety=SAFE_IF_FITTING)
def dot(x: Value, y: Value) -> Value:
    only_if(x.rank == y.rank > 0 and all(map(same, x.shape, y.shape)))
    return drop_axes(p.reduce_sum(x * y, [x.rank - 1]), [x.rank - 1])


def _arranged(x: Value, labels: str, *groups: str) -> Value:
    """`x` with one axis for each group of labels. Those in no group are summed away."""
    wanted = "".join(groups)
    summed = [axis for axis, label in enumerate(labels) if label not in wanted]
    x = p.transpose(p.reduce_sum(x, summed), [*map(labels.index, wanted), *summed])
    extents = dict(zip(wanted, x.shape, strict=False))
    return p.reshape(x, [sizes.product(extents[label] for label in group) for group in groups])


def _distinct(x: Value, labels: str) -> tuple[Value, str]:
    """The operand with distinct labels: one that occurs twice stands for a diagonal."""
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first, last = labels.index(label), labels.rindex(label)
            only_if(same(x.shape[first], x.shape[last]))
            x = diagonal(x, 0, first, last)
            labels = labels[:first] + labels[first + 1 : last] + labels[last + 1 :] + label
    return x, labels


def _unrepeated(x: Value, labels: str, other: dict[str, Size]) -> tuple[Value, str]:
    """The operand without the axes that are broadcast against those of the other."""
    axes = [i for i, label in enumerate(labels) if x.shape[i] == 1 != other.get(label, 1)]
    return drop_axes(x, axes), "".join(label for i, label in enumerate(labels) if i not in axes)


@formula("einsum", safety=SAFE_IF_FITTING, scratch=slice(1, None))
def einsum(operands: list[Value], equation: str) -> Value:
    given, _, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    only_if("->" in equation and "." not in equation and len(terms) == len(operands) <= 2)
    only_if(len(set(result)) == len(result))
    pairs = list(map(_distinct, operands, terms))
    if len(pairs) == 1:
        return _arranged(*pairs[0], *result)
    first, second = (dict(zip(labels, x.shape, strict=True)) for x, labels in pairs)
    (x, left), (y, right) = _unrepeated(*pairs[0], second), _unrepeated(*pairs[1], first)
    extents: dict[str, Size] = dict(zip(right, y.shape, strict=True))
    for label, size in zip(left, x.shape, strict=True):
        only_if(same(extents.setdefault(label, size), size))
    batch = "".join(label for label in result if label in left and label in right)
    rows = "".join(label for label in result if label not in right)
    columns = "".join(label for label in result if label not in left)
    inner = "".join(label for label in left if label in right and label not in result)
    a, b = _arranged(x, left, *batch, rows, inner), _arranged(y, right, *batch, inner, columns)
    labels = batch + rows + columns
    product = p.reshape(p.matmul(a, b) if inner else a * b, [extents[label] for label in labels])
    summed_alone = sizes.product(extents[x] for x in extents if x not in labels + inner)
    return _arranged(zero_if_none(summed_alone, product), labels, *result)
