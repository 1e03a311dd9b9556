"""From pixels to lip contours and per-frame features. Tensors only."""
