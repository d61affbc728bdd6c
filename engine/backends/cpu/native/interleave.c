// Rows as the file has them, into the panels of layout.h.
//   Shapes:  source [rows, columns]; target has room for whole panels, and its padding is left as it is (zero).
//   Work:    one thread, a panel's block at a time, which stays in the first-level cache.
//   Limit:   one load and one store for each field.
//   Checked: through every product and embedding test.
#include <string.h>

#include "layout.h"

INLINE void interleave_rows(Format format, const uint8_t *source, uint8_t *target, int rows, int columns) {
    size_t row_bytes = panel_bytes(format, columns) / PANEL_ROWS;
    for (int first = 0; first < rows; first += PANEL_ROWS, source += PANEL_ROWS * row_bytes) {
        int count = least(PANEL_ROWS, rows - first);
        for (size_t block = 0; block < row_bytes; block += format.block_bytes)
            for (int at = 0, size; at < format.block_bytes; at += size) {
                size = at >= format.halves_from && at < format.halves_to ? least(2, format.halves_to - at) : 4;
                const uint8_t *field = source + block + at;
                if (size == 1)
                    for (int row = 0; row < count; row++) target[row] = field[row * row_bytes];
                else if (size == 2)
                    for (int row = 0; row < count; row++) memcpy(target + 2 * row, field + row * row_bytes, 2);
                else
                    for (int row = 0; row < count; row++) memcpy(target + 4 * row, field + row * row_bytes, 4);
                target += size * PANEL_ROWS;
            }
    }
}

EXPORT void interleave(int type, const uint8_t *source, uint8_t *target, int rows, int columns) {
#define CASE(name, id, ...) \
    case id: interleave_rows((Format){__VA_ARGS__}, source, target, rows, columns); break;
    switch (type) { FLOAT_TYPES(CASE) QUANTISED_TYPES(CASE) }
}
