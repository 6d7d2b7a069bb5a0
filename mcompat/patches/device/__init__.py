"""Where the program runs."""
