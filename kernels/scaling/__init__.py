"""Kernels that quantise and dequantise rows in which every `width` columns share a scale.

Neighbouring rows with the same scales are a *band*. `sweeping` cuts each band into groups of whole
blocks, and takes a group through up to three steps while it is in cache:

- `measuring` finds each block's largest magnitude or, for zero points, that of either sign.
- `choosing` turns those into scales and zero points, in place. Both are f32 here, with values that
  their stored type holds exactly.
- `applying` encodes and packs the rows, or unpacks and decodes them.

`codecs` has the records that describe a job, and does not load LLVM.
"""
