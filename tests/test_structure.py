"""Rules for the source that import-linter cannot state."""

import ast
import collections
import importlib
import re
from pathlib import Path

import paddle

import oarlock
from oarlock.host import names

ROOT = Path(oarlock.__file__).parent
NODES = {
    path.relative_to(ROOT).as_posix(): list(ast.walk(ast.parse(path.read_text("utf-8"))))
    for path in ROOT.rglob("*.py")
}

ALLOWED = {
    ("api/saving/translated_layer.py", "_parameters"),  # The subclass overrides it.
    ("capture/rules/library.py", "_count_elements"),
    ("locks.py", "_current_frames"),
}
PRIVATE_PATH = re.compile(r"\bpaddle\.(base|pir|framework|([\w.]+\.)?_[A-Za-z]\w*)\b")


def test_no_two_classes_share_a_name():
    classes = [x.name for nodes in NODES.values() for x in nodes if isinstance(x, ast.ClassDef)]
    assert [name for name, count in collections.Counter(classes).items() if count > 1] == []


def defined_name(node):
    match node:
        case ast.FunctionDef(name) | ast.ClassDef(name):
            return name
        case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
            return name


def test_private_names_of_paddle_stay_in_host():
    """The name of an op, such as `Tensor._getitem_dygraph`, is only a key to `host/kernels.py`."""
    outside = {path: nodes for path, nodes in NODES.items() if not path.startswith("host/")}
    ours = {defined_name(node) for nodes in outside.values() for node in nodes}
    ours |= set(dir(collections.namedtuple("Record", [])))
    members = {*dir(paddle.Tensor), *dir(paddle.nn.Layer), *vars(paddle.nn.Layer())}

    def private_name(node):
        match node:
            case ast.Attribute(_, name) if re.match("_[^_]", name) and name not in ours:
                return name
            case ast.Constant(str(name)) if re.match("_[^_]", name) and name in members:
                return name
            case ast.Attribute(ast.Name("paddle"), name):
                paths = [f"paddle.{name}"]
            case ast.ImportFrom(module, aliases):
                paths = [f"{module}.{x.name}" for x in aliases]
            case ast.Constant(str(path)) | ast.alias(path):
                paths = [path]
            case _:
                paths = []
        return next(filter(PRIVATE_PATH.match, paths), None)

    used = {
        (path, name) for path, nodes in outside.items() for name in map(private_name, nodes) if name
    }
    assert used == ALLOWED


def qualified_names(code):
    inner = [x for x in code.co_consts if type(x) is type(code)]
    return {code.co_qualname}.union(*map(qualified_names, inner))


def test_paddle_has_each_caller_that_a_rule_names():
    """A rule for a function that Paddle has renamed would silently stop applying."""
    for caller in names.CALLERS.values():
        module = paddle
        parts = caller.split(".")[1:]
        while hasattr(module, "__path__"):
            module = importlib.import_module(f"{module.__name__}.{parts.pop(0)}")
        assert ".".join(parts) in qualified_names(module.__loader__.get_code(module.__name__))
