"""Signing in, by password or through an identity provider, and the page that each user has for themselves."""
