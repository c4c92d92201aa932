"""Time the standalone quantizer on an input far larger than the cache, against a plain copy in the same run.

python -m benchmarks.quantizer --json quantizer.json
"""

import functools
import statistics
from collections.abc import Iterator, Sequence

import torch

from benchmarks import harness, limits, tables
from benchmarks.harness import OURS, Job, Row
from ep_comm import FORMATS, Quantized, quantize
from ep_comm.cli.bench.timing import GraphDriver, Team
from ep_comm.data.formats import encoding_of
from ep_kernels.numerics.quantize import load_quantizer, quantize_torch
from ep_kernels.runtime.launch import compile_only

ROWS, WIDTH = 32768, 7168
QUANTIZED_FORMATS = tuple(format for format in FORMATS if not encoding_of(format).is_plain)


def _compile(format: str, sm: int) -> None:
    with compile_only(sm):
        load_quantizer(encoding_of(format), torch.bfloat16, WIDTH, torch.device("cpu"), sm)


def _as_bytes(quantized: Quantized) -> list[torch.Tensor]:
    return [tensor.view(torch.uint8) for tensor in (quantized.values, quantized.scales) if tensor is not None]


def measure(format: str, team: Team) -> Iterator[Row]:
    encoding, device = encoding_of(format), team.device
    x = torch.randn(ROWS, WIDTH, dtype=torch.bfloat16, device=device)
    scale = torch.full((1,), 64.0, device=device) if encoding.has_global_scale else None
    found = _as_bytes(quantize(x, format, scale))
    expected = _as_bytes(Quantized(format, *quantize_torch(x, scale, encoding), scale))
    if not all(map(torch.equal, found, expected)):
        yield {"failed": "its bytes differ from those of its torch twin"}
        return
    driver = GraphDriver({0: torch.cuda.Stream(device)})
    us = statistics.median(driver.time(lambda _: quantize(x, format, scale), rounds=10, repeats=7))
    moved = x.nbytes + sum(tensor.nbytes for tensor in found)
    yield {"tokens": ROWS, "median_us": us, "bytes": moved, "of_copy": moved / us / limits.copy_bytes_per_us(device)}


def jobs(formats: Sequence[str] = QUANTIZED_FORMATS) -> list[Job]:
    label = {"suite": "quantizer", "implementation": OURS}
    return [
        Job(label | {"format": format}, 1, functools.partial(measure, format), (functools.partial(_compile, format),))
        for format in formats
    ]


def main() -> None:
    parser = harness.new_parser(__doc__)
    parser.add_argument("--formats", nargs="+", choices=QUANTIZED_FORMATS, default=QUANTIZED_FORMATS, metavar="FORMAT")
    options = parser.parse_args()
    rows = harness.run(jobs(options.formats), options)
    harness.finish(rows, tables.markdown(rows))


if __name__ == "__main__":
    main()
