"""Arrays from and to JAX and Dask."""
