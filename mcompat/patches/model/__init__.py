"""`GPTModel` and its layers."""
