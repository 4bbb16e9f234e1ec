"""Compiles LLVM IR to object code, and loads the kinds of object code that `elf.py` does not."""

import ctypes
import itertools
import threading
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache, lru_cache
from typing import Any

import llvmlite
from llvmlite.binding.newpassmanagers import NewPassManager

from tuner.backends.cpu.host import Cpu, default_threads, host_cpu
from tuner.backends.cpu.llvm_lock import building, llvm, lock, unlocked
from tuner.backends.ir.grammar import OptLevel
from tuner.backends.runtime.code_cache import cached

_libraries = itertools.count()
_LIBRARIES_PER_LINKER = 128
"""A linker leaks 9 KB per unloaded library until it is freed itself. Its resource trackers keep it alive."""


@cache
def _target(triple: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple)


def _machine(cpu: Cpu, optimises: bool = True) -> Any:
    """A new one each time, since two threads cannot share one."""
    with lock:
        return _target(cpu.triple).create_target_machine(
            cpu=cpu.name, features=cpu.feature_string, opt=2 * optimises, reloc="pic", codemodel="small"
        )


def _optimise(module: Any, machine: Any, level: OptLevel) -> None:
    """Runs the passes for `level`. The full pipeline doubles compile time, and mostly just hoists loads from loops."""
    # Schedules choose their own vectors and unrolling.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    passes = builder.getModulePassManager() if level == "full" else llvm.create_new_module_pass_manager()
    if level == "quick":
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
    unlocked("RunNewModulePassManager")(passes, module, builder)
    # llvmlite never frees a pass manager, since one base class hides the other's disposal: 90 KB a module.
    NewPassManager._dispose(passes)
    passes.detach()


def build_object(source: str, cpu: Cpu, level: OptLevel = "full") -> bytes:
    return build_linked([source], cpu, None, level)


def build_linked(sources: Sequence[str], cpu: Cpu, exports: Collection[str] | None, level: OptLevel = "full") -> bytes:
    """One object file from several modules. Given `exports`, no other function is visible outside it."""
    with building:
        return _built(sources, cpu, exports, level)


def _built(sources: Sequence[str], cpu: Cpu, exports: Collection[str] | None, level: OptLevel) -> bytes:
    with (
        _machine(cpu, level != "none") as machine,
        llvm.create_context() as context,
        llvm.parse_assembly(sources[0], context) as module,
    ):
        for source in sources[1:]:
            module.link_in(llvm.parse_assembly(source, context))
        for function in module.functions if exports else ():
            if not function.is_declaration and function.name not in (exports or ()):
                function.linkage = "internal"
        module.triple = cpu.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        _optimise(module, machine, level)
        return _emitted(module, machine)


def _emitted(module: Any, machine: Any) -> bytes:
    library = llvm.ffi.lib
    with llvm.ffi.OutputString() as error:
        if not (buffer := unlocked("TargetMachineEmitToMemory")(machine, module, 1, error)):
            raise RuntimeError(str(error))
    code = ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
    library.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def cached_objects(modules: Sequence[tuple[str, OptLevel]], cpu: Cpu) -> list[bytes]:
    """The code of each source at its level. What the cache lacks is built on all cores."""

    def code_of(source: str, level: OptLevel) -> bytes:
        recipe = "\n".join((llvmlite.__version__, cpu.triple, cpu.name, cpu.feature_string, level, source))
        return cached(recipe, lambda: _built([source], cpu, None, level))

    waiting, built = deque(sorted(set(modules), key=lambda each: -len(each[0]))), dict[tuple[str, OptLevel], bytes]()

    def help_out() -> None:
        with suppress(Exception):  # the queue is empty, or the caller meets the same error below
            while True:
                module = waiting.popleft()
                built[module] = code_of(*module)

    # An executor would refuse work once the main thread has ended.
    helpers = [threading.Thread(target=help_out) for _ in range(min(default_threads(), len(waiting)) - 1)]
    with building, ExitStack() as started:
        with suppress(RuntimeError):  # no more threads can start
            for helper in helpers:
                helper.start()
                started.callback(helper.join)
        started.callback(waiting.clear)
        help_out()
        started.close()
        return [built.get(module) or code_of(*module) for module in modules]


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    # JITLink puts all sections of an object in one mapping, and reaches other libraries through stubs. The default
    # linker maps each section wherever there is room, and aborts if two land over 2 GB apart.
    return llvm.create_lljit_compiler(_machine(host_cpu()), use_jit_link=True)


def link(code: bytes, exports: Iterable[str], imports: Mapping[str, int]) -> Any:
    """Loads object code of any format. The result maps `exports` to addresses, and unloads the code when it goes."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in exports:
        builder.export_symbol(name)
    for name, address in imports.items():
        builder.import_symbol(name, address)
    with lock:
        number = next(_libraries)
        return builder.link(_linker(number // _LIBRARIES_PER_LINKER), f"library{number}")
