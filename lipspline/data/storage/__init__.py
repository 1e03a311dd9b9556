"""Saved files, their migrations, the output policy and exchange formats."""
