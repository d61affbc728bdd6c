"""Drafts in plain NumPy. It shares no code with the engine. Keys and values are rounded as a cache's are."""

from functools import partial

import numpy as np

from tests.support.plain_qwen import PlainQwen, sigmoid


def rms(x, weight):
    return weight * x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6)


def silu(x):
    return x * sigmoid(x)


def mtp_logits(path, tokens, passes):
    """For the positions after `tokens`, each pass being fed the best candidate of the last."""
    model = PlainQwen(path)
    w, tensors, tokens, results = model.layers[-1], model.tensors, list(tokens), []
    states = [rms(model.layer_outputs(token, at)[-1], tensors["output_norm"]) for at, token in enumerate(tokens[:-1])]
    for position in range(1, len(tokens) + passes - 1):
        embedding, state = tensors["token_embd"][tokens[position]], states[position - 1]
        x = w["nextn.eh_proj"] @ np.concatenate([rms(embedding, w["nextn.enorm"]), rms(state, w["nextn.hnorm"])])
        state = rms(model.layer(w, x, position), w["nextn.shared_head_norm"])
        if position == len(tokens) - 1:
            results.append(tensors["output"] @ state)
            tokens.append(results[-1].argmax())
            states.append(state)
    return np.array(results)


def convolutions(w, name, h):
    """DFlash 2's convolutions before and after the sublayer whose normed input is h. Other drafts have none."""
    if (base := w.get(f"{name}.base_kernel")) is None:
        return (lambda y: y,) * 2
    deltas = (h @ w[f"{name}.kernel_projection"].T).reshape(len(h), *base.shape[:2], -1)
    kernels = base + deltas.repeat(h.shape[1] // deltas.shape[-1], axis=-1)

    def convolve(side, y):
        return sum(kernels[:, side, tap] * (np.eye(len(y), k=-tap) @ y) for tap in range(base.shape[1]))

    return partial(convolve, 0), partial(convolve, 1)


def block_states(path, config, weights, tokens):
    """The target, the draft's weights, and the final states of the block whose anchor is the last of `tokens`."""
    model, w = PlainQwen(path), {name.removesuffix(".weight"): value.astype(float) for name, value in weights.items()}
    dim, taps, block = config["head_dim"], config["dflash_config"]["target_layer_ids"], config["block_size"]
    features = np.array([model.layer_outputs(token, at) for at, token in enumerate(tokens[:-1])])[:, taps]
    context = rms(features.reshape(len(features), -1) @ w["fc"].T, w["hidden_norm"])
    x = model.tensors["token_embd"][[tokens[-1]] + [config["dflash_config"]["mask_token_id"]] * (block - 1)]
    if config.get("noise"):
        angles = np.outer([1000] + [0] * (block - 1), 10000 ** (-np.arange(64) / 64))
        noise = silu(
            np.hstack([np.sin(angles), np.cos(angles)]) @ w["dspark.log_snr_fc1"].T + w["dspark.log_snr_fc1.bias"]
        )
        x = x + noise @ w["dspark.log_snr_fc2"].T + w["dspark.log_snr_fc2.bias"]

    turns = np.exp(1j * np.outer(range(len(context) + block), config["rope_theta"] ** (-np.arange(0, dim, 2) / dim)))

    def turned(heads):
        pairs = (heads[..., : dim // 2] + 1j * heads[..., dim // 2 :]) * turns[-len(heads) :, None]
        return np.concatenate([pairs.real, pairs.imag], axis=-1)

    for index in range(config["num_hidden_layers"]):
        layer = {name.split(".")[-1]: value for name, value in w.items() if name.startswith(f"layers.{index}.")}
        h = rms(x, layer["input_layernorm"])
        before, after = convolutions(w, f"layers.{index}.attention_conv", h)
        both = np.vstack([context, h := before(h)])
        q, k, v = (
            (rows @ layer[f"{name}_proj"].T).reshape(len(rows), -1, dim)
            for name, rows in zip("qkv", (h, both, both), strict=True)
        )
        q, k = turned(rms(q, layer["q_norm"])), turned(rms(k, layer["k_norm"]))
        k, v = (each.astype(np.float16).astype(float).repeat(q.shape[1] // each.shape[1], axis=1) for each in (k, v))
        odds = np.exp(np.einsum("rhd,khd->rhk", q, k) / dim**0.5)
        mixed = np.einsum("rhk,khd->rhd", odds / odds.sum(-1, keepdims=True), v).reshape(block, -1)
        x = x + after(mixed @ layer["o_proj"].T)
        h = rms(x, layer["post_attention_layernorm"])
        before, after = convolutions(w, f"layers.{index}.mlp_conv", h)
        h = before(h)
        x = x + after((silu(h @ layer["gate_proj"].T) * (h @ layer["up_proj"].T)) @ layer["down_proj"].T)
    return model, w, rms(x, w["norm"])


def dflash2_scores(path, config, weights, tokens):
    """A function of a depth in the block after `tokens` and the token before it, to its candidates' probabilities."""
    model, w, states = block_states(path, config, weights, tokens)
    head = w.get("lm_head", model.tensors["output"])
    ids = np.arange(len(head)) + weights.get("d2t", 0)
    predecessors, successors = (w[f"candidate_selector.{name}_codebook"] for name in ("predecessor", "successor"))

    def scores_after(depth, previous):
        logits, gate = head @ states[depth + 1], w["candidate_selector.hidden_projection"] @ states[depth + 1]
        best = np.argsort(-logits)[: config["dflash_config"]["selector_top_k"]]
        odds = np.exp(logits[best] + successors[ids[best]] @ (predecessors[previous] * gate))
        return dict(zip(ids[best].tolist(), odds / odds.sum(), strict=True))

    return scores_after


def dspark_logits(path, config, weights, tokens):
    """For the block whose anchor is the last of `tokens`: each row's logits, and its confidence."""
    model, w, states = block_states(path, config, weights, tokens)
    previous, logits, confidences = tokens[-1], [], []
    for state in states:
        hint = w["markov_head.markov_w1"][previous]
        logits.append(model.tensors["output"] @ state + w["markov_head.markov_w2"] @ hint)
        confidences += [
            *sigmoid(w["confidence_head.proj"] @ np.concatenate([state, hint]) + w["confidence_head.proj.bias"])
        ]
        previous = logits[-1].argmax()
    return np.array(logits), confidences
