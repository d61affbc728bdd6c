// Every kernel, compiled for the instruction set of the file that includes this.
#include "attention.h"
#include "delta_net.h"
#include "dflash.h"
#include "elementwise.h"
#include "embed.h"
#include "experts.h"
#include "hadamard.h"
#include "heads.h"
#include "kvarn.h"
#include "layer_norm.h"
#include "masked_matmul.h"
#include "matmul.h"
#include "rowwise.h"
#include "sample.h"
#include "streams.h"
#include "top_k.h"
#include "vector_attention.h"

const Kernel KERNELS[KINDS] = {
    [EMBED] = {live_rows, embed},
    [ANGLES] = {live_rows, angles},
    [NORM] = {row_run_items, norm},
    [QUANTISE] = {row_run_items, quantise},
    [MATMUL] = {matmul_items, matmul},
    [MASKED_MATMUL] = {masked_matmul_items, masked_matmul},
    [ROPE] = {row_run_items, rope},
    [STORE_KV] = {store_kv_items, store_kv},
    [CODE_TILES] = {code_tiles_items, code_tiles},
    [ATTEND] = {attend_items, attend},
    [SWIGLU] = {row_run_items, swiglu},
    [SELECT] = {live_rows, select_output},
    [SAMPLE] = {live_rows, sample},
    [NORM_ROPE] = {row_run_items, norm_rope},
    [GATE_HEADS] = {row_run_items, gate_heads},
    [GATED_NORM] = {row_run_items, gated_norm},
    [CONVOLVE] = {convolve_items, convolve},
    [DELTA_RULE] = {delta_rule_items, delta_rule},
    [ROUTE] = {row_run_items, route},
    [DISPATCH] = {dispatch_items, dispatch},
    [EXPERT_PRODUCT] = {expert_product_items, expert_product},
    [MIX] = {row_run_items, mix},
    [TOP_K] = {live_rows, top_k},
    [NORM_GROUPS] = {row_run_items, norm_groups},
    [SCALE] = {row_run_items, scale_rows},
    [SOFT_CAP] = {row_run_items, soft_cap},
    [CLAMP] = {row_run_items, clamp_rows},
    [INSERT_IMAGES] = {row_run_items, insert_images},
    [GATHER] = {row_run_items, gather_columns},
    [GLU] = {row_run_items, glu},
    [HADAMARD] = {row_run_items, hadamard},
    [LAYER_NORM] = {row_run_items, layer_norm},
    [ACTIVATE] = {row_run_items, activate_rows},
    [CONVOLVE_BLOCK] = {live_rows, convolve_block},
    [MAP_TOKENS] = {live_rows, map_tokens},
    [SCORE_PAIRS] = {live_rows, score_pairs},
    [SLICE] = {row_run_items, slice_columns},
    [CONCATENATE] = {row_run_items, concatenate},
    [PROJECT_STREAMS] = {project_streams_items, project_streams},
    [COLLAPSE_STREAMS] = {row_run_items, collapse_streams},
    [UPDATE_STREAMS] = {row_run_items, update_streams},
    [ROUTE_BY_SOFTPLUS] = {row_run_items, route_by_softplus},
    [STORE_VECTORS] = {live_rows, store_vectors},
    [COMPRESS] = {live_rows, compress},
    [STORE_ENTRIES] = {live_rows, store_entries},
    [SELECT_ENTRIES] = {select_entries_items, select_entries},
    [ATTEND_VECTORS] = {attend_vectors_items, attend_vectors},
};
