"""What trainers save becomes a model: its files, and the tokenizer of an adapter."""

import json
from pathlib import Path

import pytest

from xlarray import checkpoint

import llama_cpp
from model_files import contents
from tiny_models import QUIET, loaded, logits, saved, torch, transformers

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_empty_folder"), *QUIET]
peft, tokenizers = pytest.importorskip("peft"), pytest.importorskip("tokenizers")


def make_base(family="llama", **config):
    saved("base", family, torch.float32, **config)


def touch(folder, *names):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text("{}")


def test_what_only_resumes_training_stays_behind():
    make_base()
    touch("base", "scaler.pkl", "scheduler/scheduler_config.json", "trainer_state.json")
    kept = sorted(contents("base"))
    touch("base", "optimizer.pt", "scheduler.bin", "scaler.pt", "rng_state_3.pth", "latest")
    touch("base", "random_states_0.pkl", "global_step5/a.pt", "optimizer_0/__0_0.distcp")
    checkpoint.convert("base", "cast", element_type="bf16")
    assert sorted(contents("cast")) == kept
    checkpoint.convert("base/model.safetensors", "supplied", config="base")
    assert sorted(contents("supplied")) == [name for name in kept if "/" not in name]


@pytest.mark.parametrize("max_size", [None, "1MB"])
def test_a_step_folder_gives_files_that_transformers_finds(max_size):
    model = saved("base", "llama")
    touch("global_step5", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt")
    torch.save({"module": model.state_dict()}, "global_step5/mp_rank_00_model_states.pt")
    checkpoint.convert("global_step5", "model", config="base", max_size=max_size)
    assert torch.equal(logits(loaded("model")), logits(loaded("base")))
    Path("base/model.safetensors").rename("base/last.safetensors")
    checkpoint.convert("base", "own", max_size=max_size)
    assert sorted(contents("own")) == sorted(contents("model"))


def tokenizer(eos="<|end|>", template="base"):
    by_bytes = tokenizers.pre_tokenizers.ByteLevel
    words = [*sorted(by_bytes.alphabet()), "ab"]
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({word: at for at, word in enumerate(words)}, [("a", "b")])
    )
    inner.pre_tokenizer = by_bytes(add_prefix_space=False)
    inner.add_special_tokens(["<|end|>", eos])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=eos, chat_template=template
    )


def tune(family="llama", **settings):
    """Save a base, and an adapter with one more token, which ends a text."""
    make_base(family, vocab_size=258, eos_token_id=257, norm_topk_prob=True)
    tokenizer().save_pretrained("base")
    touch("base", "vocab.json", "added_tokens.json", "special_tokens_map.json")
    touch("base", "additional_chat_templates/tools.jinja")
    model = loaded("base")
    model.resize_token_embeddings(259, mean_resizing=False)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **settings)
    model = peft.get_peft_model(model, config).eval()
    model.save_pretrained("adapter", save_embedding_layers=True)
    tokenizer("<|over|>", template=None).save_pretrained("adapter")
    options = Path("adapter/tokenizer_config.json")
    options.write_text(json.dumps(json.loads(options.read_text()) | {"chat_template": "tuned"}))
    return model


def test_an_adapters_tokenizer_replaces_the_bases_as_a_set():
    tune()
    checkpoint.convert("base", "merged", lora="adapter")
    found = transformers.AutoTokenizer.from_pretrained("merged")
    assert (found.chat_template, found.eos_token_id) == ("tuned", 258)
    assert sorted(contents("merged")) == [
        *("config.json", "generation_config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json"),
    ]
    merged = loaded("merged")
    assert (merged.config.eos_token_id, merged.generation_config.eos_token_id) == (258, [258, 257])

    Path("adapter/generation_config.json").write_text('{"eos_token_id": 3}')
    checkpoint.convert("base", "own", lora="adapter")
    assert loaded("own").generation_config.eos_token_id == 3


def test_the_tokenizer_of_the_adapter_with_new_tokens_counts():
    tune()
    peft.get_peft_model(loaded("base"), peft.LoraConfig()).save_pretrained("other")
    tokenizer().save_pretrained("other")
    for at, adapters in enumerate([["adapter", "other"], ["other", "adapter"]]):
        checkpoint.convert("base", f"merged{at}", lora=adapters)
        assert transformers.AutoTokenizer.from_pretrained(f"merged{at}").chat_template == "tuned"


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_gguf_is_the_same_whenever_the_adapter_is_merged(family):
    tune(family, trainable_token_indices=[258, 3])
    Path("adapter/generation_config.json").write_text('{"top_k": 7}')
    checkpoint.convert("base", "direct.gguf", lora="adapter")
    checkpoint.convert("base", "merged", lora="adapter")
    checkpoint.convert("merged", "after.gguf", metadata={"general.name": "Base"})
    checkpoint.convert("base", "base.gguf")
    checkpoint.convert("base.gguf", "before.gguf", lora="adapter")
    fields = llama_cpp.read("direct.gguf")[0]
    assert fields["tokenizer.ggml.tokens"][258] == "<|over|>"
    keys = "tokenizer.chat_template", "tokenizer.ggml.eos_token_id", "general.sampling.top_k"
    assert [fields[key] for key in keys] == ["tuned", 258, 7]
    for other in "after.gguf", "before.gguf":
        assert checkpoint.diff("direct.gguf", other) == []
        bos = {"tokenizer.ggml.bos_token_id": None}  # the tokenizer has none
        assert llama_cpp.read(other)[0] | bos == fields | bos


def test_updated_experts_are_quantised_in_the_same_pass():
    tune("qwen3_moe", trainable_token_indices=[258, 3])
    checkpoint.convert("base", "direct", lora="adapter", quantize="fp8_dynamic")
    checkpoint.convert("base", "merged", lora="adapter")
    checkpoint.convert("merged", "after", quantize="fp8_dynamic")
    assert contents("direct") == contents("after")


def test_an_adapter_in_a_models_folder_is_applied_once():
    model = tune()
    checkpoint.convert("base", "merged", lora="adapter")
    for name, data in contents("adapter").items():
        Path("base", name).write_bytes(data)
    checkpoint.convert("base", "same", lora="base")
    with pytest.warns(RuntimeWarning, match="left out its own 'adapter_model.safetensors'"):
        checkpoint.convert("base", "other", lora="adapter")
    for result in "same", "other":
        assert not list(Path(result).glob("adapter*"))
        torch.testing.assert_close(logits(loaded(result)), logits(model), atol=1e-4, rtol=0)
