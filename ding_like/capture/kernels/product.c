/* out [M, N] = start + left [M, K] @ right [K, N]. The rows of `out` and `start` are dense.
 *
 * The rows and columns of `left`, and the rows of `out`, may lie at offsets that a table gives. So a convolution is a
 * product over its image's patches, without a copy of them. Each element is summed in one order, whatever the shape.
 */
#include "kernels.h"

enum { OUT, START, LEFT, RIGHT, LEFT_ROWS, LEFT_COLUMNS, OUT_ROWS };
enum { TILE_ROWS = 6, TILE_COLUMNS = LANES * TILE_VECTORS, DEPTH = 128, BLOCK_ROWS = 768, FEW_ROWS = 24 };
enum { LINE = 16, AHEAD = 2 * TILE_ROWS, MANY_ROWS = 4096 };
enum { WORTH_SHARING = 1 << 21, THIN = 32 }; /* in multiplications. A side under THIN makes a product little quicker. */

INLINE count offset_of(const Operand *table, count place, count step) {
    return table->data ? ((const count *)table->data)[place] : place * step;
}

/* Shuffling a square's two halves together log2(LANES) times transposes it, and compilers vectorise that. */
INLINE void transpose(const char *from, count step, float *to) {
    enum { HALF = LANES * LANES / 2 };
    float square[2][2 * HALF] ALIGNED;
    int side = 0;
    for (int i = 0; i < LANES; i++) VECTOR(square[0] + i * LANES) = VECTOR(from + i * step);
    UNROLLED for (int span = 1; span < LANES; span *= 2, side ^= 1)
        for (int i = 0; i < HALF; i++)
            square[!side][2 * i] = square[side][i], square[!side][2 * i + 1] = square[side][HALF + i];
    for (int i = 0; i < LANES; i++) VECTOR(to + i * TILE_COLUMNS) = VECTOR(square[side] + i * LANES);
}

/* A block of the right factor, as rows of TILE_COLUMNS that are padded with zeros. */
static void pack(const char *from, const count *step, count depth, count width, count padded, float *panel) {
    const count down = step[0], across = step[1];
    for (count j = 0; j < padded; j += LANES) {
        count k = 0, lanes = MIN(LANES, width - j);
        const char *top = from + j * across;
        if (lanes == LANES && across == 4)
            for (; k < depth; k++) VECTOR(panel + k * TILE_COLUMNS + j) = VECTOR(top + k * down);
        if (lanes == LANES && down == 4)
            for (; k + LANES <= depth; k += LANES) transpose(top + k * 4, across, panel + k * TILE_COLUMNS + j);
        for (count rest = k; rest < depth; rest++) VECTOR(panel + rest * TILE_COLUMNS + j) = (vector){0};
        for (count lane = 0; lane < lanes; lane++)
            for (count rest = k; rest < depth; rest++)
                panel[rest * TILE_COLUMNS + j + lane] = *(const float *)(top + rest * down + lane * across);
    }
}

/* At most DEPTH rows and TILE_COLUMNS columns of the right factor, and where the left one has their partners. */
typedef struct {
    const char *right;
    count down, depth, column, width, partners[DEPTH];
    int start; /* START, or OUT once that holds a part of the sum */
} Panel;

/* Some rows of the left factor times a panel. The sums stay in registers. Past the `end`, the last row stands in. */
INLINE void tile(const Instruction *op, const Panel *panel, count top, count end, const int rows, const int vectors) {
    const Operand *at = op->at;
    const char *left[TILE_ROWS], *right = panel->right;
    vector sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++) {
        left[i] = at[LEFT].data + offset_of(&at[LEFT_ROWS], MIN(top + i, end - 1), at[LEFT].step[0]);
        UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = (vector){0};
    }
    for (count k = 0; k < panel->depth; k++, right += panel->down)
        UNROLLED for (int i = 0; i < rows; i++)
            UNROLLED for (int j = 0; j < vectors; j++)
                sums[i][j] += *(const float *)(left[i] + panel->partners[k]) * VECTOR(right + 4 * LANES * j);
    UNROLLED for (int i = 0; i < rows; i++) {
        if (top + i >= end) break;
        float *to = (float *)(at[OUT].data + offset_of(&at[OUT_ROWS], top + i, at[OUT].step[0])) + panel->column;
        const float *first = panel->start == OUT ? to : (float *)(at[START].data + (top + i) * at[START].step[0]) + panel->column;
        if (panel->width == vectors * LANES) {
            UNROLLED for (int j = 0; j < vectors; j++) VECTOR(to + j * LANES) = VECTOR(first + j * LANES) + sums[i][j];
        } else {
            float row[TILE_COLUMNS] ALIGNED;
            UNROLLED for (int j = 0; j < vectors; j++) VECTOR(row + j * LANES) = sums[i][j];
            for (count j = 0; j < panel->width; j++) to[j] = first[j] + row[j];
        }
    }
}

/* A minibatch of images is too large for the caches, and the processor does not foresee a table's jumps. */
INLINE void fetch_early(const Instruction *op, const Panel *panel, count row) {
    const Operand *at = op->at;
    const char *left = at[LEFT].data + offset_of(&at[LEFT_ROWS], row, at[LEFT].step[0]);
    const char *out = at[OUT].data + offset_of(&at[OUT_ROWS], row, at[OUT].step[0]) + 4 * panel->column;
    for (count k = 0; k < panel->depth; k += LINE) __builtin_prefetch(left + panel->partners[k], 0, 2);
    for (count j = 0; j < panel->width; j += LINE) __builtin_prefetch(out + 4 * j, 0, 2);
}

INLINE void tiles(const Instruction *op, const Panel *panel, count top, count end, const int vectors) {
    for (; end - top > 4 && end - top != 8; top += TILE_ROWS) {
        for (count row = top + AHEAD; op->shape[0] > MANY_ROWS && row < MIN(top + AHEAD + TILE_ROWS, end); row++)
            fetch_early(op, panel, row);
        tile(op, panel, top, end, TILE_ROWS, vectors);
    }
    for (; end - top > 2; top += 4) tile(op, panel, top, end, 4, vectors);
    if (top < end) tile(op, panel, top, end, 2, vectors);
}

/* A piece is a block of rows, in TILE_COLUMNS columns. */
count pieces_of_product(const Instruction *op, count threads) {
    count panels = PARTS(op->shape[1], TILE_COLUMNS), blocks = PARTS(op->shape[0], BLOCK_ROWS);
    if (MAX(op->shape[0], THIN) * MAX(op->shape[1], THIN) * MAX(op->shape[2], THIN) < WORTH_SHARING) return 1;
    while (blocks * panels % threads && blocks * panels < 4 * threads) blocks++;
    return blocks * panels;
}

static void block(const Instruction *op, count top, count end, count column) {
    float packed[DEPTH * TILE_COLUMNS] ALIGNED;
    const Operand *right = &op->at[RIGHT];
    Panel panel;
    panel.column = column, panel.width = MIN(TILE_COLUMNS, op->shape[1] - column);
    const count padded = panel.width <= LANES ? LANES : panel.width <= TILE_COLUMNS / 2 ? TILE_COLUMNS / 2 : TILE_COLUMNS;
    /* Rows that lie far apart fit the cache badly, which matters once they are read often. */
    const int is_near = right->step[0] <= 4 * TILE_COLUMNS || end - top <= FEW_ROWS;
    for (count k = 0; k < op->shape[2]; k += DEPTH) {
        panel.right = right->data + k * right->step[0] + column * right->step[1], panel.down = right->step[0];
        panel.depth = MIN(DEPTH, op->shape[2] - k), panel.start = k || op->at[OUT_ROWS].data ? OUT : START;
        if (!is_near || right->step[1] != 4 || panel.width != padded) {
            pack(panel.right, right->step, panel.depth, panel.width, padded, packed);
            panel.right = (const char *)packed, panel.down = 4 * TILE_COLUMNS;
        }
        for (count e = 0; e < panel.depth; e++)
            panel.partners[e] = offset_of(&op->at[LEFT_COLUMNS], k + e, op->at[LEFT].step[1]);
        if (padded == TILE_COLUMNS) tiles(op, &panel, top, end, TILE_VECTORS);
        else if (padded == LANES) tiles(op, &panel, top, end, 1);
        else tiles(op, &panel, top, end, TILE_VECTORS / 2);
    }
}

/* With a table for its rows, the product is added to `out`, whose rows may overlap within groups of `number[0]`.
 * A piece then has whole groups, in all columns. */
int product(const Instruction *op, count piece, count pieces) {
    const count rows = op->shape[0], columns = op->shape[1], group = (count)op->number[0];
    /* The pieces form a grid, whose rows are cut between units. */
    const count across = pieces == 1 || group ? 1 : PARTS(columns, TILE_COLUMNS), down = pieces / across;
    const count grid_row = piece / across, grid_column = piece % across;
    const count unit = group ? group : TILE_ROWS, units = PARTS(rows, unit);
    const count top = grid_row * units / down * unit, end = MIN((grid_row + 1) * units / down * unit, rows);
    for (count column = grid_column * TILE_COLUMNS; column < columns && top < end; column += across * TILE_COLUMNS)
        block(op, top, end, column);
    return 0;
}
