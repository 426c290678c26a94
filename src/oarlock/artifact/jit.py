"""Compiles LLVM IR to object code, and links that into this process."""

import ctypes
import itertools
import mmap
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from oarlock import locks
from oarlock.artifact.disk_cache import cached, writing
from oarlock.schedule.target import Target

_LIBRARIES_A_LINKER = 64
_LEAST_ROOM, _ROOM_A_CHARACTER = 2**24, 32  # In bytes; the second is by the length of the IR.
_serials = itertools.count()
_METH_FASTCALL = 0x80

# llvmlite holds it in each call, and a child could not use LLVM if it were forked within one.
locks.delay_forks_by(llvm.ffi.lib._lock)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


@cache
def _machine(target: Target, optimise: bool) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if target.triple != llvm.get_process_triple():
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    # The scheduler would line up the independent chains that kernels interleave to hide latency.
    llvm.set_option("oarlock", "-enable-misched=false")
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2 if optimise else 0, reloc="pic", codemodel="small"
    )


def keep_forever(resource: Any) -> Any:
    """Leaks the resource, even at shutdown: tensors call into our code when they are freed."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))
    return resource


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """The linker of a generation. LLVM keeps some 10 KB a library, so linkers are retired."""
    host = Target(llvm.get_process_triple(), "", "", 0, 0)  # It compiles nothing.
    # The other linker maps each section apart, and aborts if two end up over 2 GB from each other.
    return llvm.create_lljit_compiler(_machine(host, False), use_jit_link=True)


class Library:
    """Linked code, which is unloaded when this object is freed."""

    def __init__(self, builder: Any) -> None:
        serial = next(_serials)
        linker = _linker(serial // _LIBRARIES_A_LINKER)
        self._code = builder.link(linker, f"oarlock{serial}")
        # The cycle collector could otherwise free the linker before the code.
        weakref.finalize(self, lambda code, linker: code.close(), self._code, linker).atexit = False

    def __getitem__(self, export: str) -> int:
        return self._code[export]


def object_code(text: str, target: Target, optimise: bool) -> bytes:
    versions = llvmlite.__version__, llvm.llvm_version_info
    return cached(f"{versions} {target} {optimise}\n{text}", lambda: _emit(text, target, optimise))


def _emit(text: str, target: Target, optimise: bool) -> bytes:
    """Runs LLVM's back end. Kernels are generated in final form, so the middle end is skipped."""
    _require_room(len(text) * _ROOM_A_CHARACTER)
    machine = _machine(target, optimise)
    header = f'target triple = "{target.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    # A context keeps every constant that it has seen, so each module gets its own.
    with llvm.create_context() as context, llvm.parse_assembly(header + text, context) as module:
        module.verify()
        return machine.emit_object(module)


def _require_room(size: int) -> None:
    """Raises MemoryError if memory is short, since LLVM aborts when an allocation fails."""
    try:
        mmap.mmap(-1, _LEAST_ROOM + size).close()
    except OSError:
        raise MemoryError("there is too little memory left to compile") from None


def link(objects: Sequence[bytes], imports: Mapping[str, int], exports: Iterable[str]) -> Library:
    _require_room(sum(map(len, objects)))
    builder = llvm.JITLibraryBuilder().add_current_process()
    for code in objects:
        builder.add_object_img(code)
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    return Library(builder)


def link_forever(
    texts: Iterable[str], target: Target, imports: Mapping[str, int], exports: Iterable[str]
) -> Library:
    """Compiles and links routines that the whole process shares."""
    with writing(True):  # They hold nothing of the call that first needs them.
        objects = [object_code(text, target, optimise=True) for text in texts]
    return keep_forever(link(objects, imports, exports))


def c_function(name: str) -> int:
    """The address of a function of CPython or of the C library."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


def builtin(address: int, state: tuple[Any, ...]) -> Callable[..., Any]:
    """A Python function of native code that takes `state`, an argument array and its length."""
    definition = _MethodDefinition(b"run", address, _METH_FASTCALL, None)
    return _new_function(ctypes.addressof(definition), (*state, definition), None)
