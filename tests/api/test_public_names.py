"""What a release promises. A line here may gain an optional argument, and may not lose one."""

import inspect
import operator
import re
from pathlib import Path

import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

import oarlock
from oarlock.cli.main import main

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
    "marker.capture_control_flow": "(fn=None)",
    "marker.dynamic_dims": "(tensor, dims)",
    "marker.force_dynamic": "(fn=None)",
    "marker.not_to_static": "(func=None)",
    "marker.unified": "(fn=None, *, for_sot=True, for_ast=True)",
    "distributed.to_static": "(layer, loader=None, loss=None, optimizer=None, strategy=None,"
    " input_spec=None, metrics=None)",
}
BASES = {
    "ConversionError": RuntimeError,
    "RecompileLimitWarning": UserWarning,
    "StaticFunction": object,
    "TranslatedLayer": nn.Layer,
    "distributed.DistModel": object,
}
# All the members of each kind of object that a user gets. The methods have their signatures.
MEMBERS = {
    "compiled": [
        *("class_instance", "dygraph_function", "function_spec", "is_property", "code"),
        *("concrete_program", "main_program", "inputs", "outputs", "program_cache"),
        *("rollback()", "train()", "eval()", "get_traced_count()"),
        "get_concrete_program(*args, **kwargs)",
        "concrete_program_specify_input_spec(input_spec=None, with_hook=False,"
        " is_prim_infer=False)",
    ],
    "function spec": ["args_name", "input_spec", "flat_input_spec", "dygraph_function"],
    "cache": ["concrete_programs()", "last()", "clear()"],
    "concrete program": ["inputs", "outputs", "parameters", "main_program", "function"],
    "variable": ["name", "shape", "dtype"],
    "main program": [
        *("state_dict(mode='all', scope=None)", "clone(for_test=False)"),
        *("global_block()", "var(name)", "inputs"),
    ],
    "report": [
        *("name", "graphs", "breaks", "host_calls", "guards", "llvm_ir", "seconds", "costs"),
        *("recompilations", "result", "write_html(path)"),
    ],
    "graph": [
        *("text", "op_count", "lowered_text", "llvm_ir", "guards", "host_calls", "seconds"),
        *("backward", "replayed_because"),
    ],
    "break": ["name", "location", "reason", "remedy"],
    "host call": ["name", "location"],
    "cost": ["kind", "cause", "location", "count", "seconds", "share"],
    "recompilation": ["name", "reason", "location"],
    "verdict": ["differences", "stage", "op", "location"],
    "error": ["cause"],
    "loaded": ["program(method_name='forward')"],
    "distributed model": [
        *("train()", "eval()", "predict()", "main_program(mode=None)"),
        *("state_dict(mode='all')", "set_state_dict(state_dict)"),
    ],
    "distributed program": ["state_dict(mode='all')"],
}
KEYWORDS_OF_SAVE = {
    "output_spec": None,
    "input_names_after_prune": None,
    "with_hook": False,
    "skip_forward": False,
    "combine_params": False,
    "separate_parameters": False,
    "skip_prune_program": False,
    "clip_extra": True,
}
FLAGS = {
    "": {"--version"},
    "run": {"-m", "-c"},
    "inspect": {"--json"},
    "convert": {"--opset", "--no-check", "--shape"},
    "bench": {"--seconds", "--shape", "--json"},
}
VARIABLES = {
    *("OARLOCK_CACHE_DIR", "OARLOCK_CHECKED", "OARLOCK_CPU"),
    *("OMP_NUM_THREADS", "TRANSLATOR_CODE_LEVEL", "TRANSLATOR_VERBOSITY"),
}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(
        inspect.Signature(
            [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        )
    )


def with_a_break(x):
    return paddle.linalg.det(x).numpy()


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    path, x = tmp_path_factory.mktemp("public") / "model", paddle.eye(2)
    net = nn.Linear(2, 2)
    compiled = oarlock.to_static(lambda x: net(x), [InputSpec([None, 2])], backend="paddle")
    broken = oarlock.to_static(with_a_break, backend="paddle")
    broken(x), broken(x.astype("float64"))
    report = oarlock.explain(broken, x)
    oarlock.save(compiled, path, **KEYWORDS_OF_SAVE)
    model = oarlock.distributed.to_static(net)
    with pytest.raises(oarlock.ConversionError) as caught:
        oarlock.to_static(with_a_break, full_graph=True, freeze=False, property=False)(x)
    return {
        "compiled": compiled,
        "function spec": compiled.function_spec,
        "cache": compiled.program_cache,
        "concrete program": compiled.concrete_program,
        "variable": compiled.inputs[0],
        "main program": compiled.main_program,
        "report": report,
        "graph": report.graphs[0],
        "break": report.breaks[0],
        "host call": report.host_calls[0],
        "cost": report.costs[0],
        "recompilation": report.recompilations[0],
        "verdict": oarlock.verify(broken, x),
        "error": caught.value,
        "loaded": oarlock.load(
            path.parent, model_filename="model.json", params_filename="model.pdiparams"
        ),
        "distributed model": model,
        "distributed program": model.main_program(),
    }


def test_the_list_of_names():
    exported = {*oarlock.__all__} - {"marker", "distributed"}
    for module in ("marker", "distributed"):
        assert module in oarlock.__all__
        exported |= {f"{module}.{name}" for name in getattr(oarlock, module).__all__}
    assert exported == {*SIGNATURES, *BASES}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature(name):
    assert signature(operator.attrgetter(name)(oarlock)) == SIGNATURES[name]


@pytest.mark.parametrize("name", BASES)
def test_a_class(name):
    assert issubclass(operator.attrgetter(name)(oarlock), BASES[name])


@pytest.mark.parametrize("kind", MEMBERS)
def test_the_members_of_an_object(kind, objects):
    owner = objects[kind]
    inherited = {"error": dir(RuntimeError()), "loaded": [*dir(nn.Layer()), "param_0", "param_1"]}
    names = {name for name in dir(owner) if name[0] != "_"} - {*inherited.get(kind, ())}
    methods = {name for name in names if inspect.isfunction(getattr(type(owner), name, None))}
    found = {name + signature(getattr(owner, name)) for name in methods} | (names - methods)
    assert found == set(MEMBERS[kind])


def test_what_that_listing_does_not_show(objects):
    assert signature(objects["main program"]._prune) == "(targets)"
    location = objects["break"].location
    line = with_a_break.__code__.co_firstlineno + 1
    assert (location.file, location.line, location.function) == (__file__, line, "with_a_break")


@pytest.mark.parametrize("command", FLAGS)
def test_the_flags_of_a_command(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    flags = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", capsys.readouterr().out))
    assert flags == FLAGS[command] | {"-h", "--help"}


def test_the_variables_of_the_environment():
    source = "".join(x.read_text("utf-8") for x in Path(oarlock.__file__).parent.rglob("*.py"))
    assert set(re.findall(r'"((?:OARLOCK|OMP|TRANSLATOR)_\w+)"', source)) == VARIABLES
