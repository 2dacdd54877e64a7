"""Decides what each step computes. Pure bookkeeping: no torch, no threads, no I/O."""
