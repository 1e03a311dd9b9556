"""Protocols, evaluation over many splits, the papers' tables and reports."""
