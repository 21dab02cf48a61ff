"""What each scheme costs a real model: `python -m benchmarks.perplexity FOLDER`.

transformers decodes each result to bf16 and runs it in f32, with the activations quantised where
the scheme says so. The text is the start of the language reference that comes with Python.
"""

import sys
import tempfile
import warnings
from pathlib import Path
from pydoc_data.topics import topics

from tabulate import tabulate

from xlarray import checkpoint
from xlarray.checkpoint.schemes import PRESETS

PASSAGES, TOKENS = 16, 512
# SmolLM2's rows of 576 need smaller blocks than the usual ones.
BLOCKS = dict.fromkeys(["fp8", "fp8_block"], (64, 64))
BLOCKS |= dict.fromkeys(["w8a16", "w4a16", "w4a16_asym"], (1, 64))


def log_probabilities(folder, passages):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    with torch.no_grad():
        model(passages[:1, :1])  # compressed-tensors decodes on first use
        torch.nn.Module.float(model)  # its own method refuses a quantised model
        return [model(one[None]).logits[0, :-1].log_softmax(-1) for one in passages]


def rows(source, place):
    from transformers import AutoTokenizer

    text = "\n".join(topics[name] for name in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(source)(text, return_tensors="pt").input_ids[0]
    passages = tokens[: PASSAGES * TOKENS].reshape(PASSAGES, TOKENS)
    exact = log_probabilities(source, passages)
    for name in "bf16", *(n for n, preset in PRESETS.items() if not preset.is_for_stacked_experts):
        folder, found = source, exact
        if name in PRESETS:
            checkpoint.convert(
                source, folder := place / name, quantize=name, block=BLOCKS.get(name)
            )
            found = log_probabilities(folder, passages)
        losses = (
            -p.gather(1, one[1:, None]).mean() for p, one in zip(found, passages, strict=True)
        )
        divergences = ((q.exp() * (q - p)).sum(1).mean() for p, q in zip(found, exact, strict=True))
        size = checkpoint.diff(source, folder, summary=True).summary.second.byte_size
        block = "x".join(map(str, BLOCKS.get(name, ())))
        perplexity, divergence = (sum(losses) / PASSAGES).exp(), sum(divergences) / PASSAGES
        yield name, block, f"{size / 1e6:.0f} MB", f"{perplexity:.2f}", f"{divergence:.3f}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as place:
        headings = "scheme", "--block", "size", "perplexity", "KL divergence"
        print(tabulate(rows(sys.argv[1], Path(place)), headings, "github", disable_numparse=True))
