"""What every other package needs: database access, the writer, notices, errors and limits."""
