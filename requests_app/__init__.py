"""The record of requests, and every door onto it."""
