"""What a release promises. A line here may gain an optional argument, and may not lose one."""

import inspect
import operator

import pytest

import oarlock

SIGNATURES = {
    "to_static": "(function=None, input_spec=None, build_strategy=None, backend=None, **options)",
    "enable_to_static": "(enable_to_static_bool)",
    "not_to_static": "(func=None)",
    "ignore_module": "(modules)",
    "save": "(layer, path, input_spec=None, **configs)",
    "load": "(path, **configs)",
    "export_onnx": "(layer, path, input_spec=None, opset_version=18)",
    "explain": "(callable, /, *args, **kwargs)",
    "verify": "(callable, /, *args, **kwargs)",
    "install": "()",
    "uninstall": "()",
    "set_num_threads": "(count)",
    "get_num_threads": "()",
    "set_code_level": "(level=100, also_to_stdout=False)",
    "set_verbosity": "(level=0, also_to_stdout=False)",
    "distributed.to_static": "(layer, loader=None, loss=None, optimizer=None, strategy=None,"
    " input_spec=None, metrics=None)",
    "distributed.DistModel.train": "(self)",
    "distributed.DistModel.eval": "(self)",
    "distributed.DistModel.predict": "(self)",
    "distributed.DistModel.state_dict": "(self, mode='all')",
    "distributed.DistModel.set_state_dict": "(self, state_dict)",
    "distributed.DistModel.main_program": "(self, mode=None)",
}
OTHERS = ["ConversionError", "RecompileLimitWarning", "StaticFunction", "TranslatedLayer", "marker"]


def test_the_list_of_names():
    assert set(oarlock.__all__) == {name.partition(".")[0] for name in (*SIGNATURES, *OTHERS)}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature(name):
    parameters = inspect.signature(operator.attrgetter(name)(oarlock)).parameters.values()
    bare = inspect.Signature([own.replace(annotation=own.empty) for own in parameters])
    assert str(bare) == SIGNATURES[name]
