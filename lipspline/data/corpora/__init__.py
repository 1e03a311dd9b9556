"""Directories, manifests, published corpora and the rendered corpus."""
