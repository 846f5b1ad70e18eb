"""The tests. The benchmarks import their helpers too, so importing this package changes nothing."""
