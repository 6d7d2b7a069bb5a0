"""Turn a language model into a critic, and keep its head in a file."""
