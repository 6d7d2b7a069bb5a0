"""Code that patches install and users call. May import torch; loaded only on use."""
