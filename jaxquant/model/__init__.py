"""Quantizes whole models by reading their jaxprs."""
