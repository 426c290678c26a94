"""Each offset has a probe, and a failed probe costs speed but no right answer."""

import functools
import resource

import paddle
import pytest

import oarlock
from oarlock.host import abi

OFFSETS = {
    abi.OBJECTS: "TYPE TUPLE_SIZE TUPLE_ITEMS REFERENT BYTEARRAY_BYTES",
    abi.DICTS: "DICT_VERSION",
    abi.CACHES: "LINK_RESULT",
    abi.TENSORS: "IMPLEMENTATION SHAPE DTYPE OFFSET STRIDES HOLDER VERSION RANK ALLOCATION_DATA"
    " ALLOCATION_DELETER",
    abi.PYLAYERS: "CONTEXT_NODE NODE_CONTEXT",
    abi.LEAVES: "AUTOGRAD_META META_NODE HOOK_COUNT REDUCE_HOOKS IS_CLEARED",
    abi.GENERATOR: "STATES SEED ENGINE",
}
each_capability = pytest.mark.parametrize("capability", abi.CAPABILITIES, ids=lambda x: x.subject)


@each_capability
@pytest.mark.parametrize("shift", [2, 2**60], ids=["near", "wild"])
def test_a_probe_passes_here_and_fails_for_a_wrong_offset(capability, shift, monkeypatch):
    assert capability()
    for name in OFFSETS[capability].split():
        with monkeypatch.context() as patch:
            patch.setattr(abi, name, getattr(abi, name) + shift)
            patch.setattr(capability, "is_present", None)
            assert not capability(), name


@pytest.mark.parametrize("word", [0, 1, 2, 4, 5])
def test_no_other_field_of_an_allocation_passes_for_its_deleter(word, monkeypatch):
    monkeypatch.setattr(abi, "ALLOCATION_DELETER", word * abi.WORD)
    monkeypatch.setattr(abi.TENSORS, "is_present", None)
    assert not abi.TENSORS()


@each_capability
def test_a_probe_passes_with_no_descriptor_to_spare(capability):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        is_present = capability.probe()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert is_present


def test_tensors_are_probed_without_strided_kernels():
    paddle.set_flags({"FLAGS_use_stride_kernel": False})
    try:
        assert abi.TENSORS.probe()
    finally:
        paddle.set_flags({"FLAGS_use_stride_kernel": True})


def test_a_word_that_writes_do_not_change_is_no_dict_version(monkeypatch):
    """As in CPython 3.14. The guard VM would take every dict for unchanged."""
    monkeypatch.setattr(abi, "DICT_VERSION", abi.TYPE)
    assert not abi.DICTS.probe()


class Triple(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


@each_capability
def test_answers_are_right_without_a_capability(capability, monkeypatch):
    monkeypatch.setattr(capability, "is_present", False)
    if capability is abi.DICTS:
        monkeypatch.setattr("oarlock.capture.guards.compiler._GuardAssembler", None)
    if capability is abi.PYLAYERS:
        monkeypatch.setattr("oarlock.host.tape.attach_bare", None)
    table, square = {"gain": 2.0}, functools.lru_cache(lambda n: n * n)

    def f(x):
        return Triple.apply(x * table["gain"] * square(2)).sum() + table.get("shift", 0.0)

    def outcome(function):
        x = paddle.to_tensor([1.0, -2.0], stop_gradient=False)
        (y := function(x)).backward()
        return y.item(), x.grad.tolist()

    compiled = oarlock.to_static(f, full_graph=False)
    for change in ({}, {}, {"gain": 5.0}, {"shift": 1.0}):
        table.update(change)
        assert outcome(f) == outcome(compiled)
    report = oarlock.explain(f, paddle.to_tensor([1.0], stop_gradient=False))
    assert f"{capability}: {capability.fallback}" in repr(report)
    is_native = capability in (abi.DICTS, abi.CACHES, abi.GENERATOR)
    assert {graph.replayed_because for graph in report.graphs} == {
        None if is_native else str(capability)
    }
    assert bool(report.breaks) == (capability in (abi.CACHES, abi.PYLAYERS))
