"""Fields of configs, and keywords and structure of layer specs."""
