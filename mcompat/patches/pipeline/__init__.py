"""Pipeline ranks and virtual stages."""
