"""Training the key and value models with Lightning."""
