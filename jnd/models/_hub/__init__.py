"""Repositories, configs, loading and saving."""
