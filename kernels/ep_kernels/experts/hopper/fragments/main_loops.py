"""What a group of warps makes of the stages of one piece. No decoded value leaves its thread."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ep_kernels.experts.folding import WINDOW, WINDOW_UNIT, codes_by_group, fold_words
from ep_kernels.experts.fragments import by_group, decode_words, scale_pairs
from ep_kernels.experts.hopper.ring import SIDE, STAGES, Ring, release, take
from ep_kernels.experts.scheduler import Piece
from ep_kernels.runtime.target import uniform


@gluon.jit
def _words(ring: Ring, stage: gl.tensor, HALF: gl.constexpr, SIZES: gl.constexpr) -> gl.tensor:
    """As `load_fragments` gives them."""
    WARPS: gl.constexpr = SIZES.warps
    GROUPS: gl.constexpr = SIZES.groups
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, GROUPS, 8 // GROUPS, 1, 1], [1, 1, 1, 8, 4], [WARPS, 1, 1, 1, 1], [4, 3, 2, 1, 0]
    )
    words = (
        ring.weights.index(stage)
        .slice(HALF * WARPS, WARPS)
        .load(gl.BlockedLayout([1, 1, 4], [1, 4, 8], [WARPS, 1, 1], [2, 1, 0]))
    )
    return gl.convert_layout(by_group(words.to(gl.uint32, bitcast=True), SIDE, GROUPS), LAYOUT, assert_trivial=True)


@gluon.jit
def _scale_words(scales: gl.shared_memory_descriptor, HALF: gl.constexpr, SIZES: gl.constexpr) -> gl.tensor:
    WARPS: gl.constexpr = SIZES.warps
    WORDS: gl.constexpr = SIZES.scale_words
    words = scales.slice(HALF * WARPS * WORDS, WARPS * WORDS).load(SIZES.scale_layout())
    return gl.reshape(words, (WARPS, WORDS // 8, 8)).to(gl.uint32, bitcast=True)


@gluon.jit
def _beside(pairs: gl.tensor, words: gl.tensor) -> gl.tensor:
    """[stripes, groups, 8 rows], made to broadcast with `words`."""
    LAYOUT: gl.constexpr = gl.SliceLayout(2, gl.SliceLayout(4, words.type.layout))
    return gl.convert_layout(pairs, LAYOUT, assert_trivial=True)[:, :, None, :, None]


@gluon.jit
def _part(x: gl.tensor, words: gl.tensor, PART: gl.constexpr, PARTS: gl.constexpr) -> gl.tensor:
    """What of `x`, which broadcasts with `words`, belongs to one of a turn's 2 or 4 runs of inputs."""
    x, _ = gl.broadcast(x, words)
    x = gl.split(gl.permute(gl.reshape(x, (x.shape[0], 2, 4, 1, 8, 4)), (0, 2, 3, 4, 5, 1)))[PART * 2 // PARTS]
    if PARTS == 4:
        x = gl.split(gl.permute(gl.reshape(x, (x.shape[0], 2, 2, 1, 8, 4)), (0, 2, 3, 4, 5, 1)))[PART % 2]
    return x


@gluon.jit
def multiply_decoded(
    ring: Ring,
    zero_words: gl.shared_memory_descriptor,
    piece: Piece,
    used: gl.tensor,
    HEIGHT: gl.constexpr,
    HALF: gl.constexpr,
    SIZES: gl.constexpr,
) -> gl.tensor:
    """In 16-bit floats, with the tile's first `HEIGHT` rows."""
    WEIGHTS: gl.constexpr = SIZES.weights
    SUMS: gl.constexpr = SIZES.sums_layout(HEIGHT)
    # The tallest sums leave registers for only half a turn's weights.
    PARTS: gl.constexpr = 4 if HEIGHT == SIDE else 2
    total = gl.zeros((SIDE, HEIGHT), gl.float32, SUMS)
    for turn in range(gl.maximum(uniform(piece.end - piece.first), 1)):
        stage = take(ring, used + turn)
        hopper.fence_async_shared()
        words, rows = _words(ring, stage, HALF, SIZES), ring.rows.index(stage).slice(0, HEIGHT)
        factors = _beside(scale_pairs(_scale_words(ring.scales.index(stage), HALF, SIZES), WEIGHTS), words)
        zeros = _beside(_scale_words(zero_words.index(stage), HALF, SIZES), words) if WEIGHTS.has_zeros else factors
        for part in gl.static_range(PARTS):
            own = _part(words, words, part, PARTS), _part(factors, words, part, PARTS), _part(zeros, words, part, PARTS)
            w = gl.convert_layout(decode_words(own[0], own[1], own[2], WEIGHTS), gl.DotOperandLayout(0, SUMS, 2), True)
            x = rows.slice(SIDE // PARTS * part, SIDE // PARTS, 1).permute((1, 0))
            total = hopper.warpgroup_mma_wait(1, (hopper.warpgroup_mma(w, x, total, is_async=True),))
        total = hopper.warpgroup_mma_wait(0, (total,))
        release(ring, stage)
    return total


@gluon.jit
def _fold(words: gl.tensor, codes: gl.tensor, window: gl.tensor, SIZES: gl.constexpr) -> gl.tensor:
    both = fold_words(words, codes, window)
    # Each word stands for its four inputs, and becomes them without being taken apart.
    both = gl.join(both, both)
    both = gl.reshape(gl.permute(gl.join(both, both), (0, 4, 2, 1, 3, 5, 6)), (64, 64))
    both = gl.convert_layout(both, gl.DotOperandLayout(0, SIZES.sums_layout(128), 4), assert_trivial=True)
    values = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [both], gl.uint8, True, 4)
    return values.to(gl.float8e4nv, bitcast=True)


@gluon.jit
def _folded_turns(
    ring: Ring,
    used: gl.tensor,
    window: gl.tensor,
    near: gl.tensor,
    far: gl.tensor,
    COUNT: gl.constexpr,
    TALL: gl.constexpr,
    HALF: gl.constexpr,
    SIZES: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """The sums of `COUNT` turns, in the registers of `near` and `far`."""
    for turn in gl.static_range(COUNT):
        stage = take(ring, used + turn)
        hopper.fence_async_shared()
        words = _words(ring, stage, HALF, SIZES)
        codes = _beside(codes_by_group(_scale_words(ring.scales.index(stage), HALF, SIZES)), words)
        for part in gl.static_range(2):
            w = _fold(_part(words, words, part, 2), _part(codes, words, part, 2), window, SIZES)
            rows = ring.rows.index(stage).slice(64 * part, 64, 1)
            pending = hopper.warpgroup_mma(
                w, rows.slice(0, 128).permute((1, 0)), near, use_acc=turn + part > 0, is_async=True
            )
            if TALL:
                w = gl.convert_layout(w, gl.DotOperandLayout(0, far.type.layout, 4), assert_trivial=True)
                more = hopper.warpgroup_mma(
                    w, rows.slice(128, 64).permute((1, 0)), far, use_acc=turn + part > 0, is_async=True
                )
                near, far = hopper.warpgroup_mma_wait(2, (pending, more))
            else:
                near = hopper.warpgroup_mma_wait(1, (pending,))
            if turn > 0 and part == 0:
                release(ring, (used + turn - 1) & (STAGES - 1))
    near, far = hopper.warpgroup_mma_wait(0, (near, far))
    release(ring, stage)
    return near, far


@gluon.jit
def multiply_folded(
    ring: Ring, windows: gl.tensor, used: gl.tensor, TALL: gl.constexpr, HALF: gl.constexpr, SIZES: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """In e4m3, with the tile's first 128 rows, and with the other 64 if it is `TALL`.

    The tensor cores keep only 14 bits of a sum, so they never add more than two turns.
    """
    TURNS: gl.constexpr = SIZES.turns
    near, far = (
        gl.zeros((64, 128), gl.float32, SIZES.sums_layout(128)),
        gl.zeros((64, 64), gl.float32, SIZES.sums_layout(64)),
    )
    near_total, far_total = near, far
    for done in range(windows):
        window, first = windows - 1 - done, used + done * TURNS
        near_total, far_total = near_total * 2.0**-WINDOW, far_total * 2.0**-WINDOW
        for turn in range(0, TURNS - 1, 2):
            near, far = _folded_turns(ring, first + turn, window, near, far, 2, TALL, HALF, SIZES)
            near_total, far_total = near_total + near, far_total + far
        if TURNS % 2 == 1:
            near, far = _folded_turns(ring, first + TURNS - 1, window, near, far, 1, TALL, HALF, SIZES)
            near_total, far_total = near_total + near, far_total + far
    return near_total * WINDOW_UNIT, far_total * WINDOW_UNIT
