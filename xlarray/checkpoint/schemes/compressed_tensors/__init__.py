"""Handles compressed-tensors, llm-compressor's format, which vLLM, SGLang and transformers load."""

METHOD = "compressed-tensors"
