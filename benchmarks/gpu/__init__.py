"""Benchmarks for a GPU. Their Llamas have random weights and an invented vocabulary, so nothing is downloaded."""
