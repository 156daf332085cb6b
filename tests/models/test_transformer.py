import pytest
import torch
from tiny_gpt2 import tiny_model, tiny_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from fl_naf.decoding import Decoder
from fl_naf.models import CachedTransformer

SIZES = {"vocab_size": 257, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
KINDS = ["full_attention", "linear_attention"]
# Two texts part ways just as a third ends, so the batch keeps its size and changes its order.
PROMPTS, TEXTS = [[5, 6], [5, 6], [9, 9]], [[1, 2, 3, 4], [7, 8, 9, 1], [4]]


def assert_scores_as_a_full_pass(module):
    model = CachedTransformer(module, tiny_tokenizer())
    paths = Decoder({"itself": model}, "plain", model=model).score(PROMPTS, TEXTS)
    for prompt, text, found in zip(PROMPTS, TEXTS, paths.log_probs, strict=True):
        with torch.no_grad():
            logits = module(torch.tensor([prompt + text]), use_cache=False).logits[0, 1:-1]
        expected = logits.double().log_softmax(-1)[range(len(text)), text]
        torch.testing.assert_close(found[: len(text)], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mistral", {**HEADS, "sliding_window": 3}),
        ("mamba", {}),
        ("minimax", {**HEADS, "num_local_experts": 2, "layer_types": KINDS}),
        ("minimax", {**HEADS, "num_local_experts": 2, "layer_types": KINDS[::-1]}),
    ],
)
def test_other_kinds_of_cache_give_the_full_forward_pass(name, options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, initializer_range=0.2, **SIZES, **options)
    assert_scores_as_a_full_pass(AutoModelForCausalLM.from_config(config).eval())


def test_a_cache_that_mixes_texts_up_is_not_used(monkeypatch):
    monkeypatch.setattr(DynamicCache, "reorder_cache", lambda *_: None)
    assert_scores_as_a_full_pass(tiny_model())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sound_cache_is_used(dtype):
    module, read = tiny_model().to(dtype), []
    cursor = CachedTransformer(module, tiny_tokenizer()).start(torch.tensor(PROMPTS))
    module.transformer.wte.register_forward_pre_hook(lambda _, given: read.append(given[0].shape))
    cursor.advance(torch.tensor([1, 2, 3]))
    assert read == [(3, 1)]
