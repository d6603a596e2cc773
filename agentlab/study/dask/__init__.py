"""Trials on Dask workers. The driver makes their model calls, and writes the recordings."""

from importlib.util import find_spec

if not find_spec("distributed"):
    raise ImportError('executor= needs the `dask` extra. In the checkout: pip install ".[dask]"')
