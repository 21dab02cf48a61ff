"""Lists the kinds of tokenizer that llama.cpp runs."""

from xlarray.checkpoint.llama_cpp.tokenizers import byte_level, pieces, word_pieces
from xlarray.checkpoint.llama_cpp.tokenizers.tokenizer import Kind

KINDS: tuple[Kind, ...] = byte_level, pieces, word_pieces
