"""Element types, layouts and shapes: pure values, which never load LLVM."""
