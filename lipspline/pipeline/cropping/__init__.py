"""Steady, upright mouth videos from whole faces: the preparation step of audio-visual speech models."""
