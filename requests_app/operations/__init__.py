"""What operators do. REST, the admin and the shell are doors onto these, and each leaves an audit entry."""
