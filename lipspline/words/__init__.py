"""From feature sequences to word scores. Tensors only."""
