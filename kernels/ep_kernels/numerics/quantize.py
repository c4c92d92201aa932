"""The one quantizer: a tile function that every kernel shares, a kernel around it, and its torch twin."""

import torch
import triton
import triton.language as tl

from ep_kernels.numerics import narrow
from ep_kernels.numerics.dequantize import decode_e8m0_torch
from ep_kernels.numerics.encoding import TRITON_TYPES, WHOLE_ROW, Encoding
from ep_kernels.numerics.sizes import ceil_div, round_up
from ep_kernels.runtime.launch import INTERPRETER, Bound, architecture, load
from ep_kernels.runtime.target import follow_previous_kernel, pointer, row_pointers, sm


@triton.jit
def load_tile(
    source: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    tile: tl.tensor,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ENCODING: tl.constexpr,
) -> tl.tensor:
    """One tile of the masked rows of a contiguous matrix, zero past its width, on its way to `ENCODING`."""
    starts = rows.to(tl.int64)[:, None] * WIDTH
    if ENCODING.is_plain or DTYPE == tl.float32 or WIDTH % 8 != 0:
        columns = (tl.arange(0, COLUMNS) + tile * COLUMNS)[None, :]
        x = tl.load(pointer(source, DTYPE) + starts + columns, mask[:, None] & (columns < WIDTH), other=0)
    else:
        # Eight elements a load, interleaved so that each thread holds a run that quantizes to 16 bytes. The runs
        # must form one axis: with rows apart, Triton 3.6 picks a layout whose maxima it then computes wrongly.
        RUN: tl.constexpr = 16 * ENCODING.packing
        firsts = (tl.arange(0, COLUMNS // RUN) * RUN + tile * COLUMNS)[None, :]
        runs = row_pointers(source + 2 * tl.ravel(starts + firsts), DTYPE) + tl.arange(0, 8)[None, :]
        left = tl.ravel(tl.where(mask[:, None], -firsts + WIDTH, 0))[:, None]
        x = tl.join(tl.load(runs, left > 0, other=0), tl.load(runs + 8, left > 8, other=0))
        if RUN == 32:
            second_half = tl.join(tl.load(runs + 16, left > 16, other=0), tl.load(runs + 24, left > 24, other=0))
            x = tl.permute(tl.join(x, second_half), (0, 3, 2, 1))
        else:
            x = tl.permute(x, (0, 2, 1))
        x = tl.reshape(x, (rows.shape[0], COLUMNS))
    return x


@triton.jit
def _divide(blocks: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Each block over its scale, which is far from both ends of fp32, rounded as a division would."""
    if sm() == 0:
        quotients = tl.div_rn(blocks, scales[:, :, None])
    else:
        # One fused correction of the product with a rounded reciprocal is exact.
        # The signs are arranged so that -0 stays -0.
        inverses = tl.div_rn(tl.full(scales.shape, 1.0, tl.float32), scales)[:, :, None]
        guesses = blocks * inverses
        excess = tl.fma(guesses, tl.broadcast_to(scales[:, :, None], blocks.shape), blocks * -1.0)
        quotients = tl.fma(excess, tl.broadcast_to(inverses * -1.0, blocks.shape), guesses)
    return quotients


@triton.jit
def _scale_blocks(blocks: tl.tensor, global_scale: tl.tensor, ENCODING: tl.constexpr) -> tuple[tl.tensor, ...]:
    """fp32 [rows, n, block] over their scales; the stored scales [rows, n]; and which are neither zero nor NaN."""
    # Comparing bits keeps a NaN, which then reaches the scale even when the elements can't express it.
    amax_bits = tl.max(blocks.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=2)
    amax = amax_bits.to(tl.float32, bitcast=True)
    if ENCODING.amax_floor > 0:
        amax = tl.where(amax < ENCODING.amax_floor, ENCODING.amax_floor, amax)
    # Dividing zero, or by it, takes a slow path, and a tile that overhangs its row is full of zeros.
    is_zero = amax == 0
    exact = tl.div_rn(tl.where(is_zero, 1.0, amax), tl.full(amax.shape, ENCODING.largest, tl.float32))
    if ENCODING.scale == "e8m0":
        scales = narrow.encode_e8m0_up(tl.where(is_zero, 0.0, exact))
        usable = amax_bits <= 0x7F800000
        scaled = blocks * narrow.decode_e8m0(254 - scales.to(tl.int32))[:, :, None]
    elif ENCODING.scale == "e4m3":
        # This order of operations is torchao's. Any other moves about 0.1% of the values.
        inverse = tl.div_rn(tl.full((), 1.0, tl.float32), global_scale)
        scales = narrow.encode_e4m3(tl.where(is_zero, 0.0, tl.div_rn(exact, inverse)))
        rounded = narrow.decode_e4m3(scales)
        usable = rounded > 0
        factors = tl.div_rn(tl.div_rn(tl.full((), 1.0, tl.float32), inverse), tl.where(usable, rounded, 1.0))
        scaled = blocks * factors[:, :, None]
    else:
        usable = amax_bits < 0x7F800000
        scales = exact
        if ENCODING.scale != "fp32":
            scales = tl.where(usable, narrow.decode_e8m0(narrow.encode_e8m0_up(exact)), exact)
        scaled = _divide(blocks, scales)
        if ENCODING.scale == "exponent":
            scales = (scales.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
    return scaled, scales, usable


@triton.jit
def _zero_unless(kept: tl.tensor, codes: tl.tensor) -> tl.tensor:
    if sm() == 0:
        codes = tl.where(kept, codes, 0)
    else:
        # Four bytes at a time. `tl.where` would take each word apart and put it together again.
        masks = tl.where(kept, 0xFF, 0).to(tl.uint8)
        codes = tl.inline_asm_elementwise("and.b32 $0, $1, $2;", "=r,r,r", [codes, masks], tl.uint8, True, pack=4)
    return codes


@triton.jit
def quantize_tile(x: tl.tensor, global_scale: tl.tensor, ENCODING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A float tile of whole blocks (or whole rows) to its stored values and row-major scales."""
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    if ENCODING.has_scales:
        BLOCK: tl.constexpr = ENCODING.block if ENCODING.block > 0 else COLUMNS
        blocks = tl.reshape(narrow.widen(x), (ROWS, COLUMNS // BLOCK, BLOCK))
        blocks, scales, usable = _scale_blocks(blocks, global_scale, ENCODING)
        scaled = tl.reshape(blocks, (ROWS, COLUMNS))
    else:
        scales = tl.zeros((ROWS, 1), tl.float32)
        scaled = narrow.widen(x) * global_scale if ENCODING.has_global_scale else x

    if ENCODING.element == "e2m1":
        even, odd = tl.split(tl.reshape(scaled, (ROWS, COLUMNS // 2, 2)))
        values = narrow.pack_e2m1(even, odd)
    elif ENCODING.element == "e4m3":
        values = narrow.encode_e4m3(scaled)
    elif ENCODING.element == "int8":
        values = narrow.encode_int8(scaled)
    elif scaled.dtype == ENCODING.value_type:
        values = scaled
    else:
        values = narrow.round_to(narrow.widen(scaled), ENCODING.value_type)
    if ENCODING.has_scales:
        by_block = tl.reshape(values, (ROWS, COLUMNS // BLOCK, BLOCK // ENCODING.packing))
        values = tl.reshape(_zero_unless(usable[:, :, None], by_block), values.shape)
    return values, scales


@triton.jit
def _quantize_kernel(
    source: tl.int64,
    values: tl.int64,
    scales: tl.int64,
    global_scale: tl.int64,
    row_count: tl.int64,
    SOURCE: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE_COLUMNS: tl.constexpr,
    ENCODING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    follow_previous_kernel()
    TILES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0) % TILES
    indices = (tl.program_id(0) // TILES).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    x, rows = load_tile(source, indices, indices < row_count, tile, SOURCE, WIDTH, COLUMNS, ENCODING), indices[:, None]
    factor = tl.load(pointer(global_scale, tl.float32)) if ENCODING.has_global_scale else 1.0
    value_tile, scale_tile = quantize_tile(x, factor, ENCODING)

    STORED: tl.constexpr = WIDTH // ENCODING.packing
    columns = (tile * value_tile.shape[1] + tl.arange(0, value_tile.shape[1]))[None, :]
    mask = (rows < row_count) & (columns < STORED)
    tl.store(pointer(values, ENCODING.value_type) + rows * STORED + columns, value_tile, mask)
    if ENCODING.has_scales:
        columns = (tile * scale_tile.shape[1] + tl.arange(0, scale_tile.shape[1]))[None, :]
        # The grid covers the padding too, where the zeros that were loaded give zero scales.
        MULTIPLE: tl.constexpr = ENCODING.scale_layout.row_multiple
        GROUP: tl.constexpr = ENCODING.scale_layout.group
        mask = rows < (row_count + (MULTIPLE - 1)) // MULTIPLE * MULTIPLE
        mask = mask & (columns < (SCALE_COLUMNS + GROUP - 1) // GROUP * GROUP)
        if ENCODING.amax_floor > 0 and MULTIPLE * GROUP > 1:
            scale_tile = tl.where((rows < row_count) & (columns < SCALE_COLUMNS), scale_tile, 0).to(scale_tile.dtype)
        offsets = ENCODING.scale_layout.offsets(rows, columns, row_count, SCALE_COLUMNS)
        tl.store(pointer(scales, ENCODING.scale_type) + offsets, scale_tile, mask)


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or a copy if it isn't contiguous or doesn't start on a multiple of 16 bytes."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def load_quantizer(
    encoding: Encoding, dtype: torch.dtype, width: int, device: torch.device, sm: int
) -> tuple[Bound, int, int]:
    """The compiled kernel, and the rows and columns of its tiles."""
    columns = encoding.tile_columns(width, 8192 if sm == INTERPRETER else 512)
    rows = max(1, (2**17 if sm == INTERPRETER else 4096) // columns)
    kernel = load(
        _quantize_kernel,
        device,
        num_warps=min(16, max(4, columns // 1024)),
        overlap=True,
        SOURCE=TRITON_TYPES[dtype],
        WIDTH=width,
        SCALE_COLUMNS=encoding.scale_columns(width),
        ENCODING=encoding,
        ROWS=min(rows, 128),
        COLUMNS=columns,
    )
    return kernel, min(rows, 128), columns


def quantize_triton(
    x: torch.Tensor, global_scale: torch.Tensor | None, encoding: Encoding
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`x` [rows, width] to its values and its scales, in one launch."""
    rows, width = x.shape
    values = x.new_empty((rows, width // encoding.packing), dtype=encoding.value_dtype)
    scales = encoding.empty_scales(rows, width, x.device)
    if x.numel():
        x = aligned(x)
        kernel, tile_rows, tile_columns = load_quantizer(encoding, x.dtype, width, x.device, architecture(x.device))
        covered = round_up(rows, encoding.scale_layout.row_multiple)
        addresses = (0 if tensor is None else tensor.data_ptr() for tensor in (x, values, scales, global_scale))
        kernel(ceil_div(covered, tile_rows) * ceil_div(width, tile_columns), *addresses, rows)
    return values, scales


def _e4m3_torch(x: torch.Tensor) -> torch.Tensor:
    codes = x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    return codes.masked_fill(x.isnan(), 0x7F).view(torch.float8_e4m3fn)


def _e2m1_torch(x: torch.Tensor) -> torch.Tensor:
    size = x.abs().clamp(max=6)
    level = torch.where(size < 2, (size * 2).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    codes = level.to(torch.uint8) | (x.signbit().to(torch.uint8) << 3)
    return codes[:, 0::2] | (codes[:, 1::2] << 4)


def _e8m0_up_torch(x: torch.Tensor) -> torch.Tensor:
    fraction, exponent = torch.frexp(x)
    codes = (exponent - (fraction == 0.5).int() + 127).clamp(0, 254)
    return codes.masked_fill(x == 0, 0).masked_fill(x.isinf(), 254).masked_fill(x.isnan(), 255).to(torch.uint8)


def _scale_blocks_torch(
    blocks: torch.Tensor, global_scale: torch.Tensor | None, encoding: Encoding
) -> tuple[torch.Tensor, torch.Tensor]:
    amax = blocks.abs().amax(dim=2, keepdim=True).clamp(min=encoding.amax_floor)
    # A tensor divisor, because on CUDA torch multiplies by the reciprocal of a Python one.
    exact = amax / torch.full_like(amax, encoding.largest)
    if encoding.scale == "e8m0":
        scales = _e8m0_up_torch(exact)
        usable, scaled = ~amax.isnan(), blocks * decode_e8m0_torch(254 - scales)
    elif encoding.scale == "e4m3":
        assert global_scale is not None
        inverse = 1 / global_scale
        scales = _e4m3_torch((exact / inverse).masked_fill(amax == 0, 0))
        usable, scaled = scales.float() > 0, blocks * ((1 / inverse) / scales.float())
    else:
        usable, scales = amax.isfinite(), exact
        if encoding.scale != "fp32":
            scales = torch.where(usable, decode_e8m0_torch(_e8m0_up_torch(exact)), exact)
        scaled = blocks / scales
        if encoding.scale == "exponent":
            scales = (scales.view(torch.int32) >> 23).to(torch.uint8)
    return torch.where(usable, scaled, 0.0), scales.squeeze(2)


def quantize_torch(
    x: torch.Tensor, global_scale: torch.Tensor | None, encoding: Encoding
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The twin of `quantize_triton`: the same bits from plain torch."""
    if encoding.is_plain:
        return x.to(encoding.value_dtype, memory_format=torch.contiguous_format, copy=True), None
    rows, width = x.shape
    scaled, scales = x.float(), None
    if encoding.has_scales:
        block, columns = width if encoding.block == WHOLE_ROW else encoding.block, encoding.scale_columns(width)
        blocks = torch.nn.functional.pad(scaled, (0, -width % block)).reshape(rows, columns, block)
        blocks, scales = _scale_blocks_torch(blocks, global_scale, encoding)
        scaled = blocks.flatten(1)[:, :width]
        scales = encoding.scale_layout.arrange(scales.contiguous())
    elif global_scale is not None:
        scaled = scaled * global_scale
    if encoding.element == "int8":
        return scaled.round().to(torch.int8).contiguous(), scales
    return (_e2m1_torch if encoding.element == "e2m1" else _e4m3_torch)(scaled).contiguous(), scales
