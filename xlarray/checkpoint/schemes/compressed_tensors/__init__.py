"""compressed-tensors, the format of llm-compressor, which vLLM, SGLang and transformers load."""

METHOD = "compressed-tensors"
