"""What a compiled function tells about its programs, as Paddle's does."""

from __future__ import annotations

import ast
import inspect
import textwrap
from typing import Any

from oarlock.api.engine import Engine
from oarlock.api.inspecting.programs import (
    ConcreteProgram,
    DeclaredSpec,
    MainProgram,
    Variable,
    concrete_program,
)
from oarlock.api.inspecting.rendering import render
from oarlock.api.spec_tracing import SpecTrace, trace_from_specs
from oarlock.api.specs import CallStructure, as_specs, specs_in
from oarlock.capture.breaks import ConversionError
from oarlock.host import jit


class Introspection:
    """The part of `StaticFunction` that compiles for reading rather than for running."""

    _engine: Engine
    _function: Any

    @property
    def class_instance(self) -> Any:
        raise NotImplementedError

    @property
    def function_spec(self) -> DeclaredSpec:
        spec = self._engine.spec
        return DeclaredSpec(spec.dygraph_function, spec.args_name, spec.input_spec)

    def _trace(
        self,
        input_spec: Any,
        keywords: Any = None,
        with_hook: bool = False,
        for_saving: bool = False,
        examples: Any = None,
    ) -> SpecTrace:
        instance = self.class_instance
        function = type(instance).__call__ if with_hook and instance is not None else self._function
        calls = self._engine.calls
        sizes = list(specs_in(as_specs(examples))) or (calls[-1].specs if calls else [])
        with jit.dynamic_mode():
            return trace_from_specs(
                function, instance, self._engine.spec, input_spec, keywords, for_saving, sizes
            )

    def _program(self, input_spec: Any, keywords: Any, with_hook: bool) -> ConcreteProgram:
        return concrete_program(self._trace(input_spec, keywords, with_hook), self._function)

    def _counted_program(self, input_spec: Any, keywords: Any, with_hook: bool) -> ConcreteProgram:
        """A program from specs. As in Paddle it counts as a compilation, once for each kind."""
        program = self._program(input_spec, keywords, with_hook)
        call = CallStructure(tuple(input_spec), keywords or {})
        self._engine.inspected.setdefault(call.form, call)
        return program

    @property
    def _calls(self) -> list[CallStructure]:
        engine = self._engine
        forms = {call.form for call in engine.calls}
        if engine.calls and self._engine.spec.input_spec is not None:
            forms.add(CallStructure(self._engine.spec.input_spec, {}).form)
        return [call for form, call in engine.inspected.items() if form not in forms] + engine.calls

    def _program_of_call(self, call: CallStructure, with_hook: bool = False) -> ConcreteProgram:
        args, kwargs = call.arguments()
        return self._program(args, kwargs, with_hook)

    def concrete_program_specify_input_spec(
        self, input_spec: Any = None, with_hook: bool = False, is_prim_infer: bool = False
    ) -> ConcreteProgram:
        """The program for the given spec, else for the decorator's, else for the latest call."""
        if input_spec is not None and not isinstance(input_spec, list | tuple):
            raise TypeError(
                f"input_spec must be a list or a tuple, not {type(input_spec).__name__}"
            )
        input_spec = self._engine.spec.input_spec if input_spec is None else as_specs(input_spec)
        if input_spec is not None:
            return self._counted_program(input_spec, None, with_hook)
        if not self._calls:
            name = self._engine.name
            raise ValueError(f"`{name}` has no input_spec and has not been called, so give it one")
        return self._program_of_call(self._calls[-1], with_hook)

    def get_concrete_program(self, /, *args: Any, **kwargs: Any) -> tuple[ConcreteProgram, Any]:
        """The program for these arguments, tensors or specs, and what runs it."""
        declared, given = self._engine.spec.input_spec or (), as_specs(args)
        is_real = [a is not b for a, b in zip(args, given, strict=True)]
        if declared:
            self._engine.spec.free_axes((None,) * self._engine.spec.is_method + args, kwargs)
        specs = [
            declared[i] if i < len(declared) and is_real[i] else x for i, x in enumerate(given)
        ]
        return self._counted_program(specs, as_specs(kwargs), False), self

    @property
    def concrete_program(self) -> ConcreteProgram:
        return self.concrete_program_specify_input_spec()

    @property
    def main_program(self) -> MainProgram:
        return self.concrete_program.main_program

    @property
    def inputs(self) -> list[Variable]:
        return self.concrete_program.inputs

    @property
    def outputs(self) -> list[Variable]:
        return self.concrete_program.outputs

    @property
    def program_cache(self) -> ProgramCache:
        return ProgramCache(self)

    def get_traced_count(self) -> int:
        """How many kinds of call have been compiled."""
        return len(self._calls)

    @property
    def code(self) -> str:
        """The graph as Python. Until a spec or a call says what the inputs are, the source."""
        names, engine = self._engine.spec.positional_names, self._engine
        if self._engine.spec.input_spec is None and not engine.calls:
            return _source(self._function, engine.name, names)
        try:
            return render(self.main_program._graph, engine.name, names)
        except ConversionError:
            if not engine.compilations:
                raise
        graphs = [compilation.trace.graph for compilation in engine.compilations]
        parts = [render(g, f"{engine.name}_part_{i}", ()) for i, g in enumerate(graphs[1:], 2)]
        return "\n\n".join([render(graphs[0], engine.name, names), *parts])


def _source(function: Any, name: str, parameters: tuple[str, ...]) -> str:
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, TypeError, SyntaxError, ValueError):
        definition = None
    if not isinstance(definition, ast.FunctionDef):
        head = f"def {name if name.isidentifier() else 'function'}({', '.join(parameters)}):"
        return f"{head}\n    ...  # Not compiled yet, and its source is not at hand.\n"
    definition.decorator_list = []
    return ast.unparse(definition) + "\n"


class ProgramCache:
    """The kinds of call that a function has been compiled for."""

    def __init__(self, owner: Introspection) -> None:
        self._owner = owner

    def __len__(self) -> int:
        return self._owner.get_traced_count()

    def concrete_programs(self) -> list[ConcreteProgram]:
        return [self._owner._program_of_call(call) for call in self._owner._calls]

    def last(self) -> tuple[CallStructure, tuple[ConcreteProgram, Any]]:
        if not self:
            raise ValueError("nothing has been compiled yet")
        call = self._owner._calls[-1]
        return call, (self._owner._program_of_call(call), self._owner)

    def clear(self) -> None:
        self._owner._engine.clear()
