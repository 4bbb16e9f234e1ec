"""Compiles LLVM IR to object code, and loads the kinds of object code that `elf.py` does not."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import llvmlite
from llvmlite.binding.newpassmanagers import NewPassManager

from tuner.backends.cpu.host import Cpu, host_cpu
from tuner.backends.cpu.llvm_lock import llvm, lock
from tuner.backends.ir.grammar import OptLevel
from tuner.backends.runtime.code_cache import cached

_libraries = itertools.count()
_LIBRARIES_PER_LINKER = 128
"""A linker leaks 9 KB per unloaded library until it is freed itself. Its resource trackers keep it alive."""


@cache
def _machine(cpu: Cpu, optimises: bool = True) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(cpu.triple).create_target_machine(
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
    passes.run(module, builder)
    # llvmlite never frees a pass manager, since one base class hides the other's disposal: 90 KB a module.
    NewPassManager._dispose(passes)
    passes.detach()


def build_object(source: str, cpu: Cpu, level: OptLevel = "full") -> bytes:
    return build_linked([source], cpu, None, level)


def build_linked(sources: Sequence[str], cpu: Cpu, exports: Collection[str] | None, level: OptLevel = "full") -> bytes:
    """One object file from several modules. Given `exports`, no other function is visible outside it."""
    with lock:
        machine = _machine(cpu, level != "none")
        with llvm.create_context() as context, llvm.parse_assembly(sources[0], context) as module:
            for source in sources[1:]:
                module.link_in(llvm.parse_assembly(source, context))
            for function in module.functions if exports else ():
                if not function.is_declaration and function.name not in (exports or ()):
                    function.linkage = "internal"
            module.triple = cpu.triple
            module.data_layout = str(machine.target_data)
            module.verify()
            _optimise(module, machine, level)
            return bytes(machine.emit_object(module))


def cached_object(source: str, cpu: Cpu, level: OptLevel) -> bytes:
    recipe = "\n".join((llvmlite.__version__, cpu.triple, cpu.name, cpu.feature_string, level, source))
    return cached(recipe, lambda: build_object(source, cpu, level))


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
