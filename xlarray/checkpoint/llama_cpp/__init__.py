"""Translates a model's settings, weights and tokenizer between transformers and llama.cpp.

Each file of `families/` lists the facts of one family. Whatever the other side would run
differently is refused.
"""

from xlarray.errors import InvalidValueError


def unsupported(reason: str) -> InvalidValueError:
    """Make the refusal of a model that cannot become a GGUF."""
    return InvalidValueError(
        f"{reason}. If llama.cpp's convert_hf_to_gguf.py takes this model, make a GGUF with that, "
        f"and then quantise it with xlarray"
    )
