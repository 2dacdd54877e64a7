"""One small set of operations: in torch (the oracle), with static shapes, in C and in Triton."""
