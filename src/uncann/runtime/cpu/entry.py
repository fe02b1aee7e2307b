"""A kernel's entry point: the loop that each thread runs, compiled to an object file and loaded from one."""

import itertools
import sys
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from uncann.runtime.cpu import target
from uncann.runtime.cpu.inlining import inline
from uncann.runtime.cpu.job import ITEMS, NEXT, PART, unpacker
from uncann.runtime.cpu.threads import Entry
from uncann.runtime.cpu.vector import call_llvm

SYMBOL = "uncann_kernel"
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_MXCSR_DEFAULT = 0x1F80  # exceptions masked, round to nearest, subnormals kept


@intrinsic
def _claim(typing: Any, job: Any) -> Any:
    """Take the next part of the job, and return its first item."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        word = [builder.gep(args[0], [_I64(index)]) for index in (NEXT, PART)]
        return builder.atomic_rmw("add", word[0], builder.load(word[1]), "acq_rel")

    return types.int64(job), emit


@intrinsic
def _swap_float_mode(typing: Any, mode: Any) -> Any:
    """Set this thread's MXCSR and return the old one. `torch.set_flush_denormal` must not change our bytes."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        if not target.X86:
            return args[0]
        old, new = cgutils.alloca_once(builder, _I32), cgutils.alloca_once_value(builder, args[0])
        call_llvm(builder, "x86.sse.stmxcsr", ir.VoidType(), old)
        call_llvm(builder, "x86.sse.ldmxcsr", ir.VoidType(), new)
        return builder.load(old)

    return types.uint32(types.uint32), emit


@intrinsic
def _publish(typing: Any) -> Any:
    """Make this thread's streaming stores visible to the others."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        if target.X86:
            call_llvm(builder, "x86.sse.sfence", ir.VoidType())

    return types.none(), emit


def _machine() -> llvm.TargetMachine:
    host = llvm.Target.from_triple(target.TRIPLE)
    # The JIT's default on x86 is the large code model, which spends an instruction and a register on each constant.
    model = {"reloc": "pic", "codemodel": "small"} if target.X86 and sys.platform == "linux" else {}
    return host.create_target_machine(target.CPU, target.FEATURES, opt=3, jit=True, **model)


def _c_wrapper(compiled: Any) -> llvm.ModuleRef:
    """A module with `void uncann_kernel(int64 *job)`, which calls the compiled function in Numba's convention."""
    context, description = compiled.target_context, compiled.fndesc
    module = context.create_module(SYMBOL)
    # Call memcpy through the GOT. The loader reserves no room for the stub of a PLT call, and aborts on one.
    module.add_named_metadata("llvm.module.flags", [_I32(7), "RtLibUseGOT", _I32(1)])
    wrapper = ir.Function(module, ir.FunctionType(ir.VoidType(), [_I64.as_pointer()]), SYMBOL)
    builder = ir.IRBuilder(wrapper.append_basic_block())
    callee = context.declare_function(module, description)
    context.call_conv.call_function(builder, callee, types.none, description.argtypes, wrapper.args)
    builder.ret_void()
    return llvm.parse_assembly(str(module))


def lower(body: Callable[..., None], parameters: tuple[types.Type, ...]) -> llvm.ModuleRef:
    """The optimised LLVM module of an entry point that calls `body(start, stop, *arguments)` on each part it takes."""
    unpack = unpacker(parameters)

    def entry(job: Any) -> None:
        mode = _swap_float_mode(_MXCSR_DEFAULT)
        arguments = unpack(job)
        start = _claim(job)
        while start < job[ITEMS]:
            body(start, min(start + job[PART], job[ITEMS]), *arguments)
            start = _claim(job)
        _publish()
        _swap_float_mode(mode)

    signature = types.none(types.CPointer(types.int64))
    compiled = inline(entry).get_compile_result(signature)
    module = llvm.parse_assembly(compiled.library.get_llvm_str())
    module.link_in(_c_wrapper(compiled))
    for value in itertools.chain(module.functions, module.global_variables):
        if value.name != SYMBOL and not value.is_declaration:
            value.linkage = "internal"
    machine = _machine()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    builder.getModulePassManager().run(module, builder)
    # Anything else would be missing in a process that loads the code from the cache, and LLVM would abort it.
    if outside := [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]:
        raise RuntimeError(f"a kernel may neither raise nor call into Python, but {body.__name__} needs {outside}")
    return module


def assembly(module: llvm.ModuleRef) -> str:
    return _machine().emit_assembly(module)


def object_file(module: llvm.ModuleRef) -> bytes:
    return _machine().emit_object(module)


def link(code: bytes) -> Any:
    """The entry point in an object file, ready to call. It keeps its machine code alive."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # llvmlite's memory manager keeps code and constants together, which the small code model relies on.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(), use_lmm=True)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    entry: Any = Entry(engine.get_function_address(SYMBOL))
    entry.engine = engine
    return entry
