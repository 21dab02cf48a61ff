"""A transformers model as llama.cpp wants it: its settings, its weights and its tokenizer.

Whatever llama.cpp would run differently is refused.
"""

from xlarray.errors import InvalidValueError


def unsupported(reason: str) -> InvalidValueError:
    return InvalidValueError(
        f"{reason}. If llama.cpp's convert_hf_to_gguf.py takes this model, make a GGUF with that, "
        f"and then quantise it with xlarray"
    )
