"""The processor that code is made for, and the way from LLVM's text to callable memory."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import llvmlite.binding as llvm

from symrl.compiler.backends.native.code import Code
from symrl.compiler.ir.nodes import UnsupportedError


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    lanes: int
    """The float32s in a vector."""
    registers: int

    @classmethod
    def of(cls, triple: str, cpu: str, features: str) -> "Target":
        has = set(features.split(","))
        if triple.startswith(("aarch64", "arm64")):
            return cls(triple, cpu, features, 4, 32)
        if not triple.startswith("x86_64"):
            raise UnsupportedError(f"the processor is {triple}, not x86-64 or AArch64")
        if {"+avx512f", "+avx512vl", "+avx512bw", "+avx512dq"} <= has:
            return cls(triple, cpu, features, 16, 32)
        return cls(triple, cpu, features, 8 if "+avx2" in has else 4, 16)

    @property
    def attributes(self) -> str:
        """Of every function. Left alone, LLVM would halve the widest vectors."""
        widths = (f'"{key}-vector-width"="{32 * self.lanes}"' for key in ("prefer", "min-legal"))
        return f"attributes #0 = {{ nounwind noinline {' '.join(widths)} }}"

    @contextlib.contextmanager
    def flushing_denormals(self, code: Code) -> Iterator[None]:
        """Adam's moments decay into denormals, on which a processor is a hundred times slower."""
        if not self.triple.startswith("x86_64"):
            before = code.call(code.symbol("llvm.aarch64.get.fpcr"), returns="i64")
            code.call(code.symbol("llvm.aarch64.set.fpcr"), before | 1 << 24)
            yield
            code.call(code.symbol("llvm.aarch64.set.fpcr"), before)
            return
        saved, changed = code.stack("i32"), code.stack("i32")
        code.call(code.symbol("llvm.x86.sse.stmxcsr"), saved)
        changed.store(saved.load("i32") | 0x8040)
        code.call(code.symbol("llvm.x86.sse.ldmxcsr"), changed)
        yield
        code.call(code.symbol("llvm.x86.sse.ldmxcsr"), saved)

    def pause(self, code: Code) -> None:
        """Tells the processor that this thread is only waiting."""
        if self.triple.startswith("x86_64"):
            code.call(code.symbol("llvm.x86.sse2.pause"))
        else:
            code.call(code.symbol("llvm.aarch64.isb"), code.literal(15, "i32"))

    def machine(self) -> llvm.TargetMachine:
        _initialize()
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=2, jit=True)

    @functools.lru_cache(512)  # noqa: B019 - agents of one kind have the same code
    def assemble(self, text: str) -> bytes:
        """The object file. The text is vectorised already, so few of LLVM's passes are needed."""
        # A context keeps every type and constant that it has seen, so each module gets its own.
        with (
            self.machine() as machine,
            llvm.create_context() as context,
            llvm.parse_assembly(text, context) as module,
        ):
            module.triple, module.data_layout = self.triple, str(machine.target_data)
            module.verify()
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            with llvm.create_pass_builder(
                machine, llvm.create_pipeline_tuning_options()
            ) as builder:
                passes.run(module, builder)
            return machine.emit_object(module)

    def load(self, text: str) -> llvm.ExecutionEngine:
        """The code in this process's memory, for as long as the result is kept."""
        code = llvm.ObjectFileRef.from_data(self.assemble(text))
        try:
            llvm.check_jit_execution()
        except OSError as error:
            raise UnsupportedError(f"the system lets no new code run: {error}") from None
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self.machine())
        engine.add_object_file(code)
        engine.finalize_object()
        return engine


@functools.cache
def host() -> Target:
    features = llvm.get_host_cpu_features().flatten()
    return Target.of(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def for_acting() -> Target:
    """The widest vectors slow some processors down for a while, and so the environment too."""
    return dataclasses.replace(host(), lanes=min(host().lanes, 8))


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
