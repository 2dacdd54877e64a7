"""One small set of operations, implemented in torch (the oracle) and natively."""
