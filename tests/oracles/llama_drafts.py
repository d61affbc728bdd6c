"""Runs drafts in llama.cpp, through its C interface."""

import ctypes

import llama_cpp as llama
import numpy as np

import benchmarks.peer  # noqa: F401  It starts llama.cpp, and silences its log.


def open_context(stack, path, **settings):
    """Open a llama.cpp context with an f32 cache, which `stack` will free. `settings` are context options."""
    model_options, options = llama.llama_model_default_params(), llama.llama_context_default_params()
    model_options.load_mtp = True
    model = llama.llama_model_load_from_file(bytes(path), model_options)
    assert model
    stack.callback(llama.llama_model_free, model)
    usual = {"n_ctx": 512, "n_threads": 1, "n_threads_batch": 1, "flash_attn_type": 0}
    for name, value in (usual | dict.fromkeys(("type_k", "type_v"), llama.GGML_TYPE_F32) | settings).items():
        setattr(options, name, value)
    context = llama.llama_init_from_model(model, options)
    assert context
    stack.callback(llama.llama_free, context)
    return context


def decode(context, first_position, tokens=None, vectors=None):
    """Run tokens, with `vectors` as their hidden states if given, or else `vectors` alone as a draft's context."""
    batch = llama.llama_batch_ext_init(context)
    for index in range(len(tokens or vectors)):
        if vectors is not None:
            values = vectors[index].ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            vector = llama.llama_embd(values, 1, vectors.shape[1])
        if tokens:
            assert llama.llama_batch_ext_add_token(batch, 0, int(tokens[index])) == index
            assert vectors is None or llama.llama_batch_ext_set_embd_state(batch, index, vector)
        else:
            assert llama.llama_batch_ext_add_embd(batch, 0, vector) == index
        llama.llama_batch_ext_set_pos(batch, index, (llama.llama_pos * 4)(*[first_position + index] * 3))
        llama.llama_batch_ext_set_output_logits(batch, index, bool(tokens))
    status = llama.llama_process(context, llama.LLAMA_PROCESS_TYPE_DECODE, batch)
    llama.llama_batch_ext_free(batch)
    assert status == 0


def copied(pointer, *shape):
    return np.ctypeslib.as_array(pointer, shape).copy()
