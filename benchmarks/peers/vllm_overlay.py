"""Make vLLM's Marlin load on a driver that is older than the CUDA toolkit which built vLLM.

    python -m benchmarks.peers.vllm_overlay DIR      (then give the benchmarks --peers DIR)

vLLM 0.36 has no Hopper machine code for Marlin's experts, only the PTX of CUDA 13.2, which a CUDA 13.0 driver (580)
refuses to compile. This compiles that same PTX, unchanged, with the newer ptxas that comes with Triton. DIR/vllm gets
links to the installed vLLM, and copies of its two libraries with the machine code in place of that PTX. The installed
files are left alone. It needs the toolkit's `fatbinary`, and no GPU. What was compiled is kept in DIR for the next run.
"""

import argparse
import concurrent.futures
import hashlib
import importlib.util
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import triton

MARKER = "marlin_compiled_ahead"
_LIBRARIES = ("_C_stable_libtorch.abi3.so", "_moe_C_stable_libtorch.abi3.so")
# A fat binary's magic number, version and header size. The size of its images follows.
_HEADER = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_PTX = 1
# The ids of vLLM's scalar types, which are the first arguments of Marlin's template.
BFLOAT16, UINT4B8, FLOAT4_E2M1 = 1125899906909960, 1125899907892224, 562949953487106
_WANTED = re.compile(
    rf"\.entry \w*(gptq_marlin_repack|moe_wna16\d+(MarlinDefault|MarlinILl{BFLOAT16}ELl({UINT4B8}|{FLOAT4_E2M1})E))"
)


def only_as_ptx(library: bytes, sm: int) -> Iterator[slice]:
    """The fat binaries that the driver would have to compile for `sm`."""
    for match in re.finditer(re.escape(_HEADER), library):
        (size,) = struct.unpack_from("<Q", library, match.end())
        at, images = match.end() + 8, []
        end = at + size
        while at < end:
            kind, header_size, payload_size, image_sm = struct.unpack_from("<H2xIQ12xI", library, at)
            images.append((kind, image_sm))
            at += header_size + payload_size
        has_machine_code = any(kind != _PTX and own // 10 == sm // 10 and own <= sm for kind, own in images)
        if not has_machine_code and any(kind == _PTX and own <= sm for kind, own in images):
            yield slice(match.start(), end)


def _compiled(original: bytes, sm: int, cache: Path) -> bytes:
    """A fat binary of the same length. Only the kernels that the peer calls are compiled, since all take long."""
    kept = cache / f"{hashlib.sha256(original).hexdigest()[:16]}.sm_{sm}.fatbin"
    if not kept.exists():
        tools = triton.knobs.nvidia
        with tempfile.TemporaryDirectory(dir=cache) as scratch:

            def run(*command: object) -> None:
                subprocess.run([str(word) for word in command], cwd=scratch, check=True, stdout=subprocess.DEVNULL)

            Path(scratch, "old.fatbin").write_bytes(original)
            run(tools.cuobjdump.path, "--extract-ptx", "all", "old.fatbin")
            ptx = next((path for path in Path(scratch).glob("*.ptx") if _WANTED.search(path.read_text())), None)
            if ptx is None:
                return original
            run(tools.ptxas_blackwell.path, f"-arch=sm_{sm}", ptx, "-o", "new.cubin")
            run("fatbinary", "--create=new.fatbin", "--compress-all", f"--image3=kind=elf,sm={sm},file=new.cubin")
            Path(scratch, "new.fatbin").rename(kept)
    if kept.stat().st_size > len(original):
        raise ValueError(f"{kept} is larger than what it replaces")
    return kept.read_bytes().ljust(len(original), b"\0")


def build(installed: Path, folder: Path, sm: int, jobs: int | None = None) -> None:
    overlay, cache = folder / "vllm", folder / "marlin"
    if overlay.exists():
        if not (overlay / MARKER).exists():
            raise FileExistsError(f"{overlay} exists, and this program didn't make it")
        shutil.rmtree(overlay)
    cache.mkdir(parents=True, exist_ok=True)
    libraries = {name: bytearray((installed / name).read_bytes()) for name in _LIBRARIES}
    with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
        work = [
            (library, span, pool.submit(_compiled, library[span], sm, cache))
            for library in libraries.values()
            for span in only_as_ptx(library, sm)
        ]
    for library, span, future in work:
        library[span] = future.result()
    overlay.mkdir()
    (overlay / MARKER).touch()
    for path in installed.iterdir():
        if path.name in libraries:
            (overlay / path.name).write_bytes(libraries[path.name])
        else:
            (overlay / path.name).symlink_to(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--sm", type=int, default=90, help="the GPU's architecture")
    parser.add_argument("--jobs", type=int, help="compilers to run at once")
    options = parser.parse_args()
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        parser.error("vLLM isn't installed")
    build(Path(spec.origin).resolve().parent, options.folder.resolve(), options.sm, options.jobs)


if __name__ == "__main__":
    main()
