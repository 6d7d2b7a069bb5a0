"""Generate the API data of `mcompat scan` from the wheels: `nox -s api`."""
