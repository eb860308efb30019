"""Readers and writers of datasets, one module for each format."""
