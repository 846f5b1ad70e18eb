"""The reasoner, with a LoRA adapter that is trained on the prompt that it answers with."""
