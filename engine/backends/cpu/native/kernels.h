// Every kernel, compiled for the instruction set of the file that includes this.
#include "attention.h"
#include "embed.h"
#include "product.h"
#include "rowwise.h"
#include "sample.h"

const Kernel KERNELS[KINDS] = {
    [EMBED] = {live_rows, embed},
    [ANGLES] = {live_rows, angles},
    [NORM] = {row_run_items, norm},
    [QUANTISE] = {row_run_items, quantise},
    [PRODUCT] = {product_items, product},
    [ROTATE] = {row_run_items, rotate},
    [STORE] = {store_kv_items, store_kv},
    [ATTEND] = {attend_items, attend},
    [GATE] = {row_run_items, gate},
    [SELECT] = {live_rows, select_output},
    [SAMPLE] = {live_rows, sample},
};
