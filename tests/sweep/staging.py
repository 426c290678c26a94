"""Splits an example into a setup, which makes its data and layers, and a function of that data.

Left in the function, the data would be constants, and the compiler could fold the example away.
"""

import ast
import random
import re

import numpy as np
import paddle
from paddle.base.unique_name import dygraph_parameter_name_checker

_MOST_ELEMENTS = 10**6  # A larger batch is cut to two rows.
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)
_MODELS = (
    paddle.nn.Layer,
    paddle.optimizer.Optimizer,
    paddle.ParamAttr,
    paddle.nn.clip.ClipGradBase,
)


def seed(number):
    paddle.seed(number)
    np.random.seed(number)
    random.seed(number)


def flat(nest):
    if isinstance(nest, dict):
        nest = list(nest.values())
    return [x for item in nest for x in flat(item)] if isinstance(nest, list | tuple) else [nest]


def _names(node, context):
    return [x.id for x in ast.walk(node) if isinstance(x, ast.Name) and type(x.ctx) is context]


def _bound(statement):
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
    if isinstance(statement, _DEFINITIONS):
        return [statement.name]
    targets = getattr(statement, "targets", [getattr(statement, "target", ast.Pass())])
    stored = [name for target in targets for name in _names(target, ast.Store)]
    blocks = (x for x in ast.iter_child_nodes(statement) if isinstance(x, ast.stmt))
    return stored + [name for inner in blocks for name in _bound(inner)]


def _is_call_of(node, name):
    function = getattr(node, "func", None)
    return name in (getattr(function, "id", None), getattr(function, "attr", None))


def _run(statement, namespace):
    exec(compile(ast.Module([statement], []), "<example>", "exec"), namespace)
    for name in _bound(statement):
        value = namespace.get(name)
        if type(value) is paddle.Tensor and value.size > _MOST_ELEMENTS and value.shape[0] > 2:
            namespace[name] = value[:2].clone()


def _fresh_namespace():
    seed(0)
    dygraph_parameter_name_checker._name_set.clear()  # Some examples name their weights.
    return {"paddle": paddle, "__name__": "example"}


class _Shown(ast.NodeTransformer):
    """What the example prints goes to the list `shown`, as values and not as text."""

    def visit_Expr(self, node):
        if not _is_call_of(node.value, "print"):
            return node
        values = ", ".join(ast.unparse(x) for item in node.value.args for x in self._values(item))
        return ast.parse(f"shown.append([{values}])").body[0]

    def _values(self, node):
        if _is_call_of(node, "numpy"):
            return [node.func.value]
        if isinstance(node, ast.JoinedStr):
            parts = [part.value for part in node.values if isinstance(part, ast.FormattedValue)]
        elif _is_call_of(node, "format"):
            parts = node.args
        else:
            return [node]
        return [value for part in parts for value in self._values(part)]


class _Literals(ast.NodeTransformer):
    """Gives a statement of its own to each tensor or layer that is made within an expression."""

    def __init__(self):
        self.statements = []

    def add(self, statement):
        if isinstance(statement, ast.Expr) and _is_call_of(statement.value, "Linear"):
            statement = ast.parse(f"layer = {ast.unparse(statement)}").body[0]
        if isinstance(statement, ast.Assign | ast.Expr):
            visit = self.generic_visit if _bound(statement) else self.visit
            statement.value = visit(statement.value)
        self.statements.append(statement)

    def visit_Call(self, node):
        makes = re.fullmatch(
            r"paddle\.(to_tensor|create_parameter|nn\.Linear)", ast.unparse(node.func)
        )
        if not makes or set(_names(node, ast.Load)) != {"paddle"}:
            return self.generic_visit(node)
        name = f"literal_{len(self.statements)}"
        self.statements += ast.parse(f"{name} = {ast.unparse(node)}").body
        return ast.copy_location(ast.Name(name, ast.Load()), node)


class Staged:
    """Runs the example once, to see what each statement makes. Raises what the example raises."""

    def __init__(self, example):
        self.subject, literals = example.subject, _Literals()
        for statement in ast.parse(example.source).body:
            literals.add(statement)
        self.steps = []  # Each statement, and whether it belongs to the setup.
        namespace, computed, used = _fresh_namespace(), set(), set()
        for statement in literals.statements:
            read = {x: namespace[x] for x in _names(statement, ast.Load) if x in namespace}
            _run(statement, namespace)
            made = [namespace.get(name) for name in _bound(statement)]
            is_setup = isinstance(statement, _DEFINITIONS) or (
                not computed & read.keys() and self._prepares(statement, read, made, used)
            )
            self.steps.append((statement, is_setup))
            if is_setup:
                computed.difference_update(_bound(statement))
                used.difference_update(_bound(statement))
            else:
                computed.update(_bound(statement))
                used.update(read)

    def _prepares(self, statement, read, made, used):
        if any(isinstance(value, _MODELS) for value in flat(made)):
            return True
        if any(_is_call_of(node, "print") for node in ast.walk(statement)):
            return False
        if any(_is_call_of(node, self.subject) for node in ast.walk(statement)):
            return False
        held = {
            name
            for name, value in read.items()
            if any(isinstance(x, (paddle.Tensor, *_MODELS)) for x in flat(value))
        }
        sets_attribute = isinstance(getattr(statement, "targets", [None])[0], ast.Attribute)
        return not held or (sets_attribute and not held & used)

    def instance(self):
        """A new function and its tensors. It returns all that the example names or prints."""
        namespace, tensors, lines = _fresh_namespace(), {}, []
        for number, (statement, is_setup) in enumerate(self.steps):
            if not is_setup:
                lines += self._observed(statement)
                continue
            _run(statement, namespace)
            for name in _bound(statement):
                value = namespace.get(name)
                holder = tensors if type(value) is paddle.Tensor and value.is_dense() else namespace
                holder[f"{name}_{number}"] = value
                lines += ast.parse(f"{name} = {name}_{number}").body
        module = ast.parse(f"def example({', '.join(tensors)}):\n shown = []\n return shown")
        module.body[0].body[1:1] = lines
        exec(compile(ast.unparse(module), "<example>", "exec"), namespace)
        return namespace["example"], list(tensors.values())

    def _observed(self, statement):
        statement = _Shown().visit(ast.parse(ast.unparse(statement))).body[0]
        if isinstance(statement, ast.Expr) and not _is_call_of(statement.value, "append"):
            return ast.parse(f"shown.append({ast.unparse(statement)})").body
        names = ", ".join(_bound(statement) if isinstance(statement, ast.Assign) else ())
        return [statement, *ast.parse(f"shown.append([{names}])").body]
