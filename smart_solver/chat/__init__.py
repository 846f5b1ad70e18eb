"""Talking to a vision-language chat model."""
