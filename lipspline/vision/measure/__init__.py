"""Each recipe's per-frame features of tracked lips."""
