"""Patching as a researcher would write it with TransformerLens alone, to judge tomlens by."""

import torch

NAMES = {
    "resid": "hook_resid_pre",
    "resid_post": "hook_resid_post",
    "attn": "hook_attn_out",
    "mlp": "hook_mlp_out",
    "neuron": "mlp.hook_post",
    "head": "attn.hook_z",
    "q": "attn.hook_q",
    "k": "attn.hook_k",
    "v": "attn.hook_v",
    "pattern": "attn.hook_pattern",
}


@torch.no_grad()
def read(model, text, site, layer):
    kept = []
    hooks = [(f"blocks.{layer}.{NAMES[site]}", lambda value, hook: kept.append(value[0].clone()))]
    model.run_with_hooks(model.to_tokens(text), fwd_hooks=hooks)
    return kept[0]


def write(site, layer, head, positions, values):
    """A hook that puts `values`, laid out as `read` gives them, at the positions."""

    def hook(value, hook):
        value, part = value.clone(), slice(None) if head is None else head
        for index, position in enumerate(positions):
            if site == "pattern":
                value[0, part, position, : values.shape[-1]] = values[part, index]
            else:
                value[0, position, part] = values[index, part]
        return value

    return f"blocks.{layer}.{NAMES[site]}", hook


@torch.no_grad()
def logprobs(model, text, answer, hooks=()):
    tokens, length = model.to_tokens(f"{text} {answer}"), model.to_tokens(text).shape[1]
    logits = model.run_with_hooks(tokens, fwd_hooks=list(hooks))[0, length - 1 : -1]
    return logits.log_softmax(-1).gather(1, tokens[0, length:, None])[:, 0]


def score(model, text, pair, hooks=()):
    answer, foil = (logprobs(model, text, a, hooks).sum() for a in (pair.answer, pair.foil))
    return float(answer - foil)
