"""Removes a person's texts and name from every table. Counts and costs stay."""
