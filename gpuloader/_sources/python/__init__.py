"""Sources for Python objects: tables, dask collections, containers, generators and queries."""
