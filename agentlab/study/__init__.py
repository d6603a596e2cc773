"""Running variants on cases: scheduling, recordings, shared setups, forks and Dask."""
