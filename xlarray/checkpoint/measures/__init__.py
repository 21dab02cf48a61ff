"""What is computed from the values of tensors, block by block: hashes and differences."""
