"""Tiny models with random weights, and their tokenizers, built with no download."""

from importlib.metadata import version

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

HAS_HOOKED = version("transformer-lens").startswith("3.")
ARCHITECTURES = ["gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma2", "neox"]
LAYERS, HEADS, CONTEXT, WINDOW = 3, 4, 160, 10

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n{{ m.content | trim }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n"
    "{% if enable_thinking is defined and not enable_thinking %}[no thoughts]\n{% endif %}"
    "{% endif %}"
)
# Words in the corpus become one token each; any other word takes several.
CORPUS = (
    "Anna Ben Cara puts moves thinks sees does not see this the key coin in to is box bag jar "
    "red blue and then stays leaves room it was that . , Anna Ben Cara"
)


def make_tokenizer(sentencepiece=False, adds_bos=False, corpus=()):
    if sentencepiece:
        core = Tokenizer(models.BPE(unk_token="<unk>"))
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [chr(code) for code in range(33, 127)] + ["\n"]
    else:
        core = Tokenizer(models.BPE())
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>", "<unk>"], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([CORPUS, "Anna", "Ben", "Cara", *corpus], trainer)
    if adds_bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


def make_config(architecture, vocab_size, context=CONTEXT):
    tokens = {"vocab_size": vocab_size, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    if architecture == "gpt2":
        return transformers.GPT2Config(
            n_embd=32, n_layer=LAYERS, n_head=HEADS, n_positions=context, **tokens
        )
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "max_position_embeddings": context,
        **tokens,
    }
    if architecture == "opt":
        return transformers.OPTConfig(ffn_dim=48, word_embed_proj_dim=32, **sizes)
    sizes["intermediate_size"] = 48
    if architecture == "neox":
        return transformers.GPTNeoXConfig(rotary_pct=0.5, **sizes)
    sizes["num_key_value_heads"] = 2
    # Windows shorter than the prompts and low soft caps, so that ignoring one changes the result.
    return {
        "llama": lambda: transformers.LlamaConfig(**sizes),
        "mistral": lambda: transformers.MistralConfig(sliding_window=WINDOW, **sizes),
        "qwen2": lambda: transformers.Qwen2Config(**sizes),
        "qwen3": lambda: transformers.Qwen3Config(head_dim=16, **sizes),
        "gemma2": lambda: transformers.Gemma2Config(
            head_dim=16,
            sliding_window=WINDOW,
            query_pre_attn_scalar=12,
            attn_logit_softcapping=2.0,
            final_logit_softcapping=3.0,
            **sizes,
        ),
    }[architecture]()


def randomise(model):
    """Default weights are so small that a wrong patch would pass for a right one."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_gain = weight.ndim == 1 and name.endswith(("weight", ".w"))
            weight.copy_(torch.randn(weight.shape, generator=generator) * 0.25 + float(is_gain))
    return model


def save_model(architecture, folder, context=CONTEXT, **tokenizer_options):
    tokenizer = make_tokenizer(**tokenizer_options)
    config = make_config(architecture, len(tokenizer), context)
    randomise(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_hooked(architecture, folder):
    """A HookedTransformer with the options that TransformerLens sets for this architecture."""
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    make_tokenizer().save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    llama = {
        "normalization_type": "RMS",
        "final_rms": True,
        "positional_embedding_type": "rotary",
        "gated_mlp": True,
        "act_fn": "silu",
        "n_key_value_heads": 2,
    }
    local = {"use_local_attn": True, "window_size": WINDOW}
    name, options = {
        "gpt2": ("GPT2LMHeadModel", {"act_fn": "gelu_new"}),
        "llama": ("LlamaForCausalLM", llama),
        "mistral": ("MistralForCausalLM", {**llama, **local, "attn_types": ["local"] * LAYERS}),
        "qwen2": ("Qwen2ForCausalLM", {**llama, "rotary_base": 1_000_000}),
        "qwen3": ("Qwen3ForCausalLM", {**llama, "use_qk_norm": True}),
        "gemma2": (
            "Gemma2ForCausalLM",
            {
                **llama,
                **local,
                "attn_types": ["local", "global", "local"],
                "act_fn": "gelu_pytorch_tanh",
                "use_normalization_before_and_after": True,
                "attn_scores_soft_cap": 2.0,
                "output_logits_soft_cap": 3.0,
                "attn_scale": 12**0.5,
            },
        ),
        "neox": (
            "GPTNeoXForCausalLM",
            {
                "act_fn": "gelu",
                "parallel_attn_mlp": True,
                "positional_embedding_type": "rotary",
                "rotary_dim": 4,
            },
        ),
    }[architecture]
    config = HookedTransformerConfig(
        n_layers=LAYERS,
        n_heads=HEADS,
        d_model=32,
        d_head=8,
        d_mlp=48,
        n_ctx=CONTEXT,
        d_vocab=len(tokenizer),
        original_architecture=name,
        device="cpu",
        **options,
    )
    return randomise(HookedTransformer(config, tokenizer=tokenizer)).eval()
