"""From the language's operations to LLVM IR."""
