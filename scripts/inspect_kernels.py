"""Checks a build's compiled kernels, which needs no GPU.

Every kernel must keep its values in registers. Those in sm90_*.cu must use wgmma, with several in
flight, and those in sm80_*.cu must use mma.sync. CUTLASS's must use Blackwell's own
instructions. Without those kernels, the libraries must stay within their size limit.
Each probe must repeat the instruction that it claims to time between two readings of the clock.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LARGEST_LIBRARY_BYTES = 30_000_000

WGMMA = re.compile(r"\b[HIQ]GMMA\.")
MMA_SYNC = re.compile(r"\bHMMA\.")
WAIT_FOR_ALL_WGMMA = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x0\b")
LOCAL_MEMORY = re.compile(r"\b(LDL|STL)\b")

# Kernels that use mma.sync on every GPU: they have too few rows to fill a wgmma.
NARROW_KERNELS = {"decode_kernel", "fp4_stream_gemm"}
# Folders, files and kernels that only convert, route or move data.
DATA_MOVERS = {
    "backward_prepare",
    "backward_sinks",
    "formats",
    "moe",
    "pack_activations",
    "pack_used_activations",
    "parallel",
    "reset_tickets",
    "round_sums",
    "sm80_rows.cu",
    "sum_splits",
    "widen_activations",
}

# What a CUTLASS kernel must hold, by the words of its file's name. UTCCP copies scales into tensor
# memory and LDTM reads sums from it; ACQBULK waits for the kernel before, which it overlaps.
CUTLASS_INSTRUCTIONS = {
    "sm100_.*": ["UTMALDG", "LDTM", "ACQBULK"],
    "sm100_nvfp4_one_sm": ["UTCOMMA.4X", "UTCCP"],
    "sm100_nvfp4_two_sms": ["UTCOMMA.2CTA.4X", "UTCCP"],
    "sm100_.*half": ["UTCHMMA"],
    "sm100_.*e4m3": ["UTCQMMA"],
    "sm120_nvfp4": ["UTMALDG", "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X"],
}
CUTLASS_CONFIGURATIONS = 12

PROBES = Path("lab/probes")
PROBE_UNROLL = 16
INSTRUCTION_BYTES = 16
# The disassembler's names for a probe's tags: an input's unit and suffix, and a space's accesses.
TENSOR_INPUTS = {
    "f16": ("H", ""),
    "bf16": ("H", ".BF16"),
    "tf32": ("H", ".TF32"),
    "e4m3": ("Q", ".E4M3.E4M3"),
    "s8": ("I", ".S8.S8"),
}
LOADS = {
    "Shared": "LDS{}",
    "Peer": "LD.E{}.STRONG.GPU",
    "ThroughL1": "LDG.E{}.STRONG.SM",
    "ThroughL2": "LDG.E{}.STRONG.GPU",
}
STORES = {"Shared": "STS.128", "Peer": "ST.E.128.STRONG.GPU", "ThroughL2": "STG.E.128"}
TCGEN05_KINDS = {
    "KindF16": "UTCHMMA{}",
    "KindTf32": "UTCHMMA{}",
    "KindFp8": "UTCQMMA{}",
    "KindInt8": "UTCIMMA{}",
    "KindNvfp4": "UTCOMMA{}.4X",
}
TMEM_MOVES = {"Load": "LDTM{}", "Store": "STTM{}", "Copy": "UTCCP.T.S"}
BLOCK_SCALES = {"nvfp4": "UE4M3.4X", "mxfp4": "E8"}
SPECIAL_FUNCTIONS = {
    "Exp2": {"MUFU.EX2": PROBE_UNROLL},
    "Exp2Halves": {"MUFU.EX2.F16": 2 * PROBE_UNROLL},
    "Tanh": {"MUFU.TANH": PROBE_UNROLL},
}
# Kernels that are timed as a whole.
STREAM_KERNELS = {
    "stream_copy": {"LDG.E.128": 1, "STG.E.128": 1},
    "stream_triad": {"LDG.E.128": 2, "FFMA": 4, "STG.E.128": 1},
}


@dataclass
class Kernel:
    source: Path
    architecture: str
    signature: str
    instructions: list[str]

    @property
    def name(self) -> str:
        match = re.search(r"(\w+)[<(]", self.signature)
        return match[1] if match else self.signature

    @property
    def tags(self) -> list[str]:
        """Its template arguments, without their namespaces."""
        match = re.search(r"<(.*)>", self.signature)
        return [tag.split("::")[-1] for tag in match[1].split(", ")] if match else []

    def count(self, pattern: re.Pattern[str]) -> int:
        return sum(bool(pattern.search(instruction)) for instruction in self.instructions)


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def find_disassembler() -> None:
    """Puts pip's cuobjdump and nvdisasm on the path, ahead of any in the toolkit."""
    folders = [str(found.parent) for at in sys.path for found in Path(at).glob("nvidia/*/bin/nvd*")]
    os.environ["PATH"] = os.pathsep.join([*folders, os.environ["PATH"]])
    if not (shutil.which("cuobjdump") and shutil.which("nvdisasm")):
        sys.exit("cuobjdump or nvdisasm is missing; `make inspect` installs them")


def cuda_objects(build: Path, folder: Path) -> Iterator[tuple[Path, Path]]:
    """Yields each CUDA source under a folder with its object file."""
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"]).resolve()
        output = re.search(r" -o (\S+)", entry["command"])
        if output and source.suffix == ".cu" and source.is_relative_to(ROOT / folder):
            yield source.relative_to(ROOT), Path(entry["directory"], output[1])


def parse_kernels(source: Path, listing: str) -> Iterator[Kernel]:
    for architecture, code in re.findall(r"code for (sm_\w+)(.*?)(?=code for |\Z)", listing, re.S):
        for function in code.split("Function : ")[1:]:
            signature = output_of("c++filt", function.split(maxsplit=1)[0]).strip()
            instructions = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", function)
            yield Kernel(source, architecture, signature, instructions)


def is_serialised(kernel: Kernel) -> bool:
    """When ptxas gives up on pipelining a function, it waits for each wgmma before the next."""
    in_flight = False
    for instruction in kernel.instructions:
        if WGMMA.search(instruction):
            if in_flight:
                return False
            in_flight = True
        elif WAIT_FOR_ALL_WGMMA.search(instruction):
            in_flight = False
    return kernel.count(WGMMA) > 1


def faults_of(kernel: Kernel) -> Iterator[str]:
    if spills := kernel.count(LOCAL_MEMORY):
        yield f"spills: {spills} instructions use local memory"
    if is_serialised(kernel):
        yield "waits for every wgmma before the next"
    for name, opcodes in CUTLASS_INSTRUCTIONS.items():
        for opcode in opcodes if re.fullmatch(name, kernel.source.stem) else []:
            if not kernel.count(re.compile(rf"\b{re.escape(opcode)}\b")):
                yield f"has no {opcode} instruction"
    if DATA_MOVERS & {*kernel.source.parts, kernel.name}:
        return
    if kernel.name in NARROW_KERNELS or kernel.source.name.startswith("sm80_"):
        if not kernel.count(MMA_SYNC):
            yield "has no HMMA instruction"
    elif kernel.source.name.startswith("sm90_") and not kernel.count(WGMMA):
        yield "has no HGMMA or QGMMA instruction"


def has_blackwell(build: Path) -> bool:
    return any(source.name.startswith("sm100_") for source, _ in cuda_objects(build, Path("src")))


def inspect_kernels(build: Path) -> Iterator[str]:
    wgmma_total = mma_total = cutlass_total = 0
    for_blackwell = has_blackwell(build)
    for source, object_file in cuda_objects(build, Path("src")):
        kernels = list(parse_kernels(source, output_of("cuobjdump", "-sass", object_file)))
        wgmma = sum(kernel.count(WGMMA) for kernel in kernels)
        mma = sum(kernel.count(MMA_SYNC) for kernel in kernels)
        wgmma_total += wgmma
        mma_total += mma
        cutlass_total += sum(kernel.name == "cutlass_gemm" for kernel in kernels)
        print(f"{source}: {len(kernels)} kernels, {wgmma} wgmma, {mma} mma.sync")
        compiled_for = {kernel.architecture for kernel in kernels}
        if for_blackwell and "sm_80" in compiled_for and not {"sm_100", "sm_120"} <= compiled_for:
            yield f"{source} is portable, but was not compiled for sm_100 and sm_120"
        for kernel in kernels:
            for fault in faults_of(kernel):
                yield f"{source}: {kernel.signature} for {kernel.architecture} {fault}"
    if not (wgmma_total and mma_total):
        yield f"{build} lacks tensor-core kernels; was it built with nvcc?"
    if for_blackwell and cutlass_total != CUTLASS_CONFIGURATIONS:
        yield f"{build} has {cutlass_total} CUTLASS kernels, and not {CUTLASS_CONFIGURATIONS}"


def tensor_opcode(instruction: str, shape: str, tags: list[str]) -> str:
    dtype, accumulator, _, sparse = tags[:4]
    unit, suffix = TENSOR_INPUTS[dtype]
    sums = "" if accumulator == "s32" else f".{accumulator.upper()}"
    return f"{unit}{instruction}{'.SP' if sparse == 'true' else ''}.{shape}{sums}{suffix}"


def claims_of(probe: Kernel) -> dict[str, int]:
    """The opcodes that a probe's name and tags promise, and how often each must occur."""
    tags = probe.tags
    match probe.name:
        case "time_wgmma":
            k = {"f16": 16, "bf16": 16, "tf32": 8}.get(tags[0], 32) * (1 + (tags[3] == "true"))
            return {
                tensor_opcode("GMMA", f"64x{tags[2]}x{k}", tags): PROBE_UNROLL,
                "WARPGROUP.DEPBAR.LE": PROBE_UNROLL if tags[5] == "true" else 0,
            }
        case "time_mma_sync":
            return {tensor_opcode("MMA", f"168{tags[2]}", tags): PROBE_UNROLL}
        case "time_block_scaled":
            return {f"OMMA.SF.16864.F32.E2M1.E2M1.{BLOCK_SCALES[tags[0]]}": PROBE_UNROLL}
        case "time_tcgen05":
            pair = ".2CTA" if tags[1] == "2" else ""
            claims = {TCGEN05_KINDS[tags[0]].format(pair): PROBE_UNROLL}
            return claims if tags[3] == "2" else {**claims, f"UTCBAR{pair}": PROBE_UNROLL}
        case "time_tmem":
            moves = [TMEM_MOVES[tags[0]]] if tags[0] in TMEM_MOVES else []
            claims = {
                move.format("" if tags[1] == "true" else ".x32"): PROBE_UNROLL for move in moves
            }
            return {**claims, "LDS.128": PROBE_UNROLL if tags[2] == "true" else 0}
        case "time_special":
            return SPECIAL_FUNCTIONS[tags[0]]
        case "time_shared_chase":
            return {LOADS[tags[0]].format(""): PROBE_UNROLL}
        case "time_global_chase":
            return {LOADS[tags[0]].format("" if tags[1] == "true" else ".64"): PROBE_UNROLL}
        case "time_shared_moves" | "time_global_moves":
            opcode = STORES[tags[0]] if tags[1] == "true" else LOADS[tags[0]].format(".128")
            return {opcode: PROBE_UNROLL}
        case "time_map":
            return dict.fromkeys(
                ["LDG.E.64.STRONG.GPU", "ATOMG.E.EXCH.64.STRONG.GPU"], PROBE_UNROLL
            )
        case "time_tma":
            return {"UTMALDG.3D": 1}
    return STREAM_KERNELS.get(probe.name, {})


def timed_loops(probe: Kernel) -> Iterator[str]:
    """Yields the instructions that a branch repeats, and that lie between two clock readings."""
    repeated: set[int] = set()
    for at, instruction in enumerate(probe.instructions):
        if branch := re.search(r"\bBRA\b.*0x(\w+)$", instruction):
            repeated.update(range(int(branch[1], 16) // INSTRUCTION_BYTES, at))
    readings = [at for at, text in enumerate(probe.instructions) if "SR_CLOCKLO" in text]
    if probe.name == "time_tcgen05":  # It may also read the clock inside its loop.
        readings = [readings[0], readings[-1]]
    timing = False
    for at, instruction in enumerate(probe.instructions):
        timing ^= at in readings
        if timing and at in repeated:
            yield instruction


def faults_of_probe(probe: Kernel) -> Iterator[str]:
    if probe.count(LOCAL_MEMORY):
        yield "uses local memory"
    if probe.architecture.startswith("sm_8") and (probe.name == "time_tma" or "Peer" in probe.tags):
        return
    claims = claims_of(probe)
    if probe.name.startswith("time_") and not claims:
        yield "claims no instruction; add it to claims_of"
    timed = probe.instructions if probe.name in STREAM_KERNELS else list(timed_loops(probe))
    opcodes = [re.sub(r"^@\S+ ", "", instruction).split()[0] for instruction in timed]
    for opcode, wanted in claims.items():
        if opcodes.count(opcode) != wanted:
            yield f"times {opcode} {opcodes.count(opcode)} times, and not {wanted}"
    if probe.name == "time_wgmma":
        a_in_registers = {bool(re.search(r"R\d+, R\d+, gdesc", i)) for i in timed if "GMMA" in i}
        if a_in_registers != {probe.tags[4] == "true"}:
            yield "takes A from the wrong place"
    if probe.name == "time_tcgen05":
        a_in_tmem = {bool(re.search(r"MMA\S* tmem", i)) for i in timed if "MMA" in i}
        if a_in_tmem != {probe.tags[2] == "true"}:
            yield "takes A from the wrong place"


def inspect_probes(build: Path) -> Iterator[str]:
    checked = 0
    for source, object_file in cuda_objects(build, PROBES):
        for probe in parse_kernels(source, output_of("cuobjdump", "-sass", object_file)):
            checked += bool(claims_of(probe))
            for fault in faults_of_probe(probe):
                yield f"{source}: {probe.signature} for {probe.architecture} {fault}"
    print(f"{PROBES}: {checked} timed kernels")
    if not checked:
        yield f"{build} lacks the probes"


def inspect_sizes(build: Path) -> Iterator[str]:
    for library in "librafter.so", "librafter.a":
        size = (build / library).stat().st_size
        print(f"{library}: {size:,} bytes")
        if size > LARGEST_LIBRARY_BYTES and not has_blackwell(build):
            yield f"{library} is over the limit of {LARGEST_LIBRARY_BYTES:,} bytes"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder of a finished build")
    parser.add_argument("--sizes", action="store_true", help="check only the libraries' sizes")
    options = parser.parse_args()
    faults = list(inspect_sizes(options.build))
    if not options.sizes:
        find_disassembler()
        faults += [*inspect_kernels(options.build), *inspect_probes(options.build)]
    if faults:
        sys.exit("\n".join(f"FAILED: {fault}" for fault in faults))


if __name__ == "__main__":
    main()
