"""The REST routes for reading the record and operating the server."""
