"""Builds the pretrained models. It is not part of the installed package."""
