"""GPU kernels for the work between an encoder's matrix products, in Triton. fused.py launches them.

Each passes over its data once, and finds a clip's bounds in the packed rows. Row counts are never
specialised on, so that each is compiled once for a model, not again for each batch.
"""

# mypy: ignore-errors
# (Triton reads annotations as its own types, and has none for a pointer.)

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def normalize_rows(
    x, residual, total, out, gain, shift, rows, eps,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, GROUP_SIZE: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """out = activation(layer_norm(x + residual)), and total = x + residual. Any pointer but x and out may be None.

    With GROUP_SIZE, there is no norm: each group of that many rows has one row of `gain` and `shift`.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    index, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
    y = tl.load(x + index, mask, 0).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + index, mask, 0).to(tl.float32)
    if total is not None:
        tl.store(total + index, y, mask)
    if GROUP_SIZE:
        group_index = row // GROUP_SIZE * WIDTH + column
        y = y * tl.load(gain + group_index, mask) + tl.load(shift + group_index, mask)
    else:
        y = tl.where(mask, y - tl.sum(y, 1, keep_dims=True) / WIDTH, 0)
        y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / WIDTH + eps)
        if gain is not None:
            y = y * tl.load(gain + column, column < WIDTH) + tl.load(shift + column, column < WIDTH)
    if ACTIVATION == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif ACTIVATION == "swish":
        y *= tl.sigmoid(y)
    elif ACTIVATION == "relu":
        y = tl.where(y < 0, 0, y)
    tl.store(out + index, y, mask)


@triton.jit
def sum_clips(x, out, starts, lengths, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr):
    clip, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, length = tl.load(starts + clip), tl.load(lengths + clip).to(tl.int32)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tile_start in range(0, length, ROWS):
        step = tile_start + tl.arange(0, ROWS)[:, None]
        sums += tl.load(x + (start + step) * WIDTH + column[None, :], (step < length) & (column[None, :] < WIDTH), 0)
    tl.store(out + clip * WIDTH + column, tl.sum(sums, 0), column < WIDTH)


@triton.jit
def convolve_clips(
    x, weight, bias, out, starts, lengths,
    WIDTH: tl.constexpr, GROUP: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, TAPS: tl.constexpr,
    PADDING: tl.constexpr, DEPTHWISE: tl.constexpr,
):  # fmt: skip
    """Over time, for GROUP channels of one clip. `weight` is [taps, width] or [groups, taps, COLUMNS, COLUMNS]."""
    tile_start, group, clip = tl.program_id(0) * ROWS, tl.program_id(1), tl.program_id(2)
    start, length = tl.load(starts + clip), tl.load(lengths + clip).to(tl.int32)
    if tile_start >= length:
        return
    step, lane = tile_start + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)
    column = group * GROUP + lane[None, :]
    column_mask = (lane[None, :] < GROUP) & (column < WIDTH)
    x += start * WIDTH
    y = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in range(TAPS):
        source = step + tap - PADDING
        inputs = tl.load(x + source * WIDTH + column, (source >= 0) & (source < length) & column_mask, 0)
        if DEPTHWISE:
            y += inputs.to(tl.float32) * tl.load(weight + tap * WIDTH + column, column_mask, 0)
        else:
            index = ((group * TAPS + tap) * COLUMNS + lane[:, None]) * COLUMNS + lane[None, :]
            y = tl.dot(inputs, tl.load(weight + index), y)
    if bias is not None:
        y += tl.load(bias + column, column_mask, 0)
    tl.store(out + (start + step) * WIDTH + column, y, (step < length) & column_mask)


@triton.jit
def compute_attention(
    qkv, terms, table, out, starts, lengths, table_size,
    HEADS: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    TERMS: tl.constexpr, LEFT: tl.constexpr, RIGHT: tl.constexpr,
):  # fmt: skip
    """Flash attention for ROWS queries of one head and clip, with either position bias of positions.py.

    With `table`, the bias is table[head, query, key] * terms[query, head]. With `terms` alone, it is
    terms[query, head, LEFT + offset], where the key's offset is clamped to -LEFT and RIGHT.
    """
    tile_start, head, clip = tl.program_id(0) * ROWS, tl.program_id(1), tl.program_id(2)
    start, length = tl.load(starts + clip), tl.load(lengths + clip).to(tl.int32)
    if tile_start >= length:
        return
    step, column = tile_start + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    query = tl.minimum(step, length - 1)  # rows past the end repeat the last, and are not stored
    qkv += start * (3 * HEADS * SIZE) + head * SIZE
    queries = tl.load(qkv + query[:, None] * (3 * HEADS * SIZE) + column, column < SIZE, 0)
    row_max = tl.full([ROWS], float("-inf"), tl.float32)
    row_sum, output = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    if terms is not None:
        term_pointer = terms + ((start + query) * HEADS + head) * TERMS

    # Far from the queries, every key has the same clamped offset. So keys go in three phases: before, near, after.
    near_start, near_end = 0, length
    if terms is not None and table is None:
        near_start = tl.maximum(tile_start - LEFT, 0) // KEYS * KEYS
        near_end = tl.minimum(tl.cdiv(tile_start + ROWS + RIGHT, KEYS) * KEYS, length)
    for phase in tl.static_range(3):
        if phase == 1 or (terms is not None and table is None):
            if terms is not None:
                term = tl.load(term_pointer + (LEFT + RIGHT if phase == 2 else 0)).to(tl.float32)[:, None]
            key_begin = 0 if phase == 0 else (near_start if phase == 1 else tl.cdiv(near_end, KEYS) * KEYS)
            for key_start in range(key_begin, near_start if phase == 0 else (near_end if phase == 1 else length), KEYS):
                key = tl.multiple_of(key_start, KEYS) + tl.arange(0, KEYS)
                index, key_mask = key[:, None] * (3 * HEADS * SIZE) + column, (key[:, None] < length) & (column < SIZE)
                scores = tl.dot(queries, tl.trans(tl.load(qkv + HEADS * SIZE + index, key_mask, 0)))
                if table is not None:
                    scores += term * tl.load(table + (head * table_size + step[:, None]) * table_size + key[None, :])
                elif terms is not None:
                    if phase == 1:
                        offset = tl.minimum(tl.maximum(key[None, :] - query[:, None], -LEFT), RIGHT)
                        scores += tl.load(term_pointer[:, None] + LEFT + offset)
                    else:
                        scores += term
                scores = tl.where(key[None, :] < length, scores * 1.4426950408889634, float("-inf"))  # for exp2
                new_max = tl.maximum(row_max, tl.max(scores, 1))
                weights, decay = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
                values = tl.load(qkv + 2 * HEADS * SIZE + index, key_mask, 0)
                output = tl.dot(weights.to(values.dtype), values, output * decay[:, None])
                row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 1)
    index = ((start + step[:, None]) * HEADS + head) * SIZE + column
    tl.store(out + index, output / row_sum[:, None], (step[:, None] < length) & (column < SIZE))
