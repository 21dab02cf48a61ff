"""ggml's block types: records of 32 to 256 values, to ggml's bytes and back.

`table` has a row for each type. It names the type's `fields`, from which both packing and
`decoding` follow, and its `recipes`, which are made of `searches`. `encoding` runs those.
"""
