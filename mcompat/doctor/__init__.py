"""`mcompat doctor`: collect plain records about the environment, then render them."""
