"""A rule for one caller vanishes silently if a library renames that function."""

import ast
import importlib
import inspect
import types

import pytest

from oarlock.capture.rules import call_sites

CALLERS = sorted(
    {
        name
        for node in ast.walk(ast.parse(inspect.getsource(call_sites)))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "rule_within"
        for name in eval(ast.unparse(node.args[0]), vars(call_sites))
    }
)


def defined_names(code):
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield inner.co_qualname
            yield from defined_names(inner)


def resolves(name):
    """Whether a frame can have this name: its module's, and then that of its code."""
    path = name
    while path := path.rpartition(".")[0]:
        try:
            module = importlib.import_module(path)
        except ModuleNotFoundError:
            continue
        code = module.__loader__.get_code(module.__name__)
        return name in {f"{module.__name__}.{defined}" for defined in defined_names(code)}
    return False


@pytest.mark.parametrize("name", CALLERS)
def test_caller_exists(name):
    assert resolves(name)


def test_renamed_or_moved_callers_are_noticed():
    assert "paddle.tensor.manipulation.reshape" in CALLERS
    assert not resolves("paddle.tensor.manipulation.reshape_renamed")
    assert not resolves("paddle.reshape")  # Exported here, and defined elsewhere.
