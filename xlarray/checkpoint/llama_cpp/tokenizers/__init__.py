"""Translates a folder's tokenizer to a GGUF's properties (`writing`) and back (`reading`).

A GGUF must give the tokens that transformers gives for the folder. `loading` finds out how
transformers would cut text, and one of the kinds then finds llama.cpp's way to do the same.
"""
