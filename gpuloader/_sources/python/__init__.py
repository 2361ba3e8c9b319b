"""Rows that are Python objects already: tables, collections, containers and generators."""
