"""Each stage's speed beside stock transformers. Run `python -m benchmarks --help`."""
