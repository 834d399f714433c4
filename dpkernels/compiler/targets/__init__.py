"""From LLVM IR to SPIR-V or PTX."""
